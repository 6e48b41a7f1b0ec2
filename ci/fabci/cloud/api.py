"""Calls to EC2 and SSM: what is repeated, and what each refusal means."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from fabci.execution.signals import POLL
from fabci.model.debug_log import logger
from fabci.model.errors import EXIT_USAGE, InfrastructureError

USUAL_REGION = "us-west-2"
_LONGEST = 1500
_BUSY = {
    *("RequestLimitExceeded", "Throttling", "ThrottlingException"),
    *("Unavailable", "ServiceUnavailable"),
}
_BROKEN = {"InternalError", "InternalFailure", "InternalServerError", "500", "502", "503", "504"}
_FORBIDDEN = {"UnauthorizedOperation", "AccessDenied", "AccessDeniedException"}
_STRANGER = {
    *("AuthFailure", "InvalidClientTokenId", "UnrecognizedClientException", "RequestExpired"),
    *("ExpiredToken", "ExpiredTokenException", "SignatureDoesNotMatch"),
}
_OUR_MISTAKE = (
    *("InvalidAMIID.", "InvalidGroup.", "InvalidGroupId.", "InvalidKeyPair.", "InvalidSubnetID."),
    *("InvalidCapacityReservationId.", "InvalidInstanceType", "InvalidParameter"),
    "InvalidBlockDeviceMapping",
)


class AwsTimeouts(Struct, frozen=True):
    """The seconds of `Ec2`'s settings of the same names."""

    outage: float
    consistency: float
    shutdown_timeout: float


class Clock:
    """All waiting for AWS goes through one. `check` raises to end a wait."""

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self.check = check

    def now(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        logger.debug("waiting %.2f s for AWS", seconds)
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, POLL))

    def tries(self, limit: float, first: float = 0.25, longest: float = 10.0) -> Iterator[None]:
        """At once, then after ever longer pauses, and a last time when `limit` is up."""
        deadline, pause = self.now() + limit, first
        while True:
            yield
            if (left := deadline - self.now()) <= 0:
                return
            self.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, longest)


class AwsError(InfrastructureError):
    def __init__(self, message: str, code: str = "", *, may_have_acted: bool = False) -> None:
        super().__init__(message)
        self.code = code
        """AWS's own. Empty if it gave no answer."""
        self.may_have_acted = may_have_acted
        """One of the tries was not answered, so it may have been carried out."""
        if code.startswith(_OUR_MISTAKE):
            self.exit_code = EXIT_USAGE


class Aws:
    def __init__(
        self, region: str | None, timeouts: AwsTimeouts, clock: Clock, endpoint: str | None = None
    ) -> None:
        """Makes no call. Raises AwsError without credentials."""
        import boto3  # slow to import
        from botocore.exceptions import BotoCoreError

        self.timeouts, self.clock = timeouts, clock
        try:
            self._session = boto3.Session(region_name=region)
            self.region: str = self._session.region_name or USUAL_REGION
            if not self._session.get_credentials():
                raise AwsError(
                    "there are no AWS credentials: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                    "AWS_SECRET_ACCESS_KEY, or give this machine a role"
                )
            self._clients = {"ec2": self._client("ec2", endpoint)}
        except (BotoCoreError, ValueError) as problem:
            raise AwsError(f"AWS's settings or credentials cannot be used: {problem}") from None
        self.endpoint: str = self._clients["ec2"].meta.endpoint_url

    def call(
        self, operation: str, service: str = "ec2", *, once: bool = False, **parameters: Any
    ) -> Any:
        """A call that is throttled or not answered is repeated as it was. Raises AwsError."""
        from botocore import exceptions, parsers

        client = self._clients.get(service) or self._client(service, None)
        self._clients[service] = client
        action = f"{service}:{client.meta.method_to_api_mapping[operation]}"
        is_unsure, code, said = False, "", ""
        for _ in self.clock.tries(0 if once else self.timeouts.outage, longest=20.0):
            try:
                logger.info("calling %s in %s", action, self.region)
                reply = getattr(client, operation)(**parameters)
                logger.info("%s succeeded", action)
                return reply
            except exceptions.ClientError as problem:
                error = problem.response.get("Error", {})
                code, said = (
                    error.get("Code") or "",
                    " ".join((error.get("Message") or "").split())[:_LONGEST],
                )
                is_unsure |= code in _BROKEN
                if code not in _BUSY | _BROKEN:
                    message = _explain(action, code, said)
                    logger.info("%s failed: %s", action, code)
                    raise AwsError(message, code, may_have_acted=is_unsure) from None
            except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError) as problem:
                code, said = "", str(problem)
            except (
                exceptions.ConnectionError,
                exceptions.HTTPClientError,
                exceptions.IncompleteReadError,
                parsers.ResponseParserError,
            ) as problem:
                is_unsure, code, said = True, "", str(problem)
            except exceptions.BotoCoreError as problem:
                raise AwsError(f"{action}: {problem}", may_have_acted=is_unsure) from None
            logger.warning("%s did not get through: %s %s", action, code, said)
        last = ": ".join(filter(None, [code, said]))
        message = f"{action} did not get through in {self.timeouts.outage:g} s: {last}"
        raise AwsError(message, code, may_have_acted=is_unsure)

    def find(self, operation: str, key: str, filters: dict[str, list[str]]) -> list[Any]:
        """All pages. Unlike ids, filters find nothing where there is nothing, and do not fail."""
        wanted = [{"Name": name, "Values": values} for name, values in filters.items()]
        found: list[Any] = []
        page: dict[str, Any] = {}
        while True:
            reply = self.call(operation, Filters=wanted, **page)
            found += reply.get(key, [])
            if not reply.get("NextToken"):
                return found
            page = {"NextToken": reply["NextToken"]}

    def instances(self, filters: dict[str, list[str]]) -> dict[str, Any]:
        """By id."""
        reservations = self.find("describe_instances", "Reservations", filters)
        return {one["InstanceId"]: one for batch in reservations for one in batch["Instances"]}

    def _client(self, service: str, endpoint: str | None) -> Any:
        from botocore.config import Config

        # botocore's own retries would wait on another clock, and also repeat capacity errors.
        once = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=60)
        return self._session.client(service, self.region, endpoint_url=endpoint, config=once)


def _explain(action: str, code: str, said: str) -> str:
    if code in _FORBIDDEN:
        also = ", or one that it brings with it" if action == "ec2:RunInstances" else ""
        return f"the AWS credentials lack the permission {action}{also} ({code}: {said})"
    if code in _STRANGER:
        return f"AWS does not accept the credentials ({code}: {said})"
    return f"{action}: {code}: {said}"
