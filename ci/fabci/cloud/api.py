"""Call EC2 and SSM through boto3, with retries, and turn their failures into clear errors."""

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from fabci.execution.signals import POLL
from fabci.model.debug_log import logger
from fabci.model.errors import EXIT_USAGE, InfrastructureError

DEFAULT_REGION = "us-west-2"
_LONGEST_MESSAGE = 1500
_THROTTLED = {
    *("RequestLimitExceeded", "Throttling", "ThrottlingException"),
    *("Unavailable", "ServiceUnavailable"),
}
_SERVER_ERRORS = {
    "InternalError",
    "InternalFailure",
    "InternalServerError",
    "500",
    "502",
    "503",
    "504",
}
_FORBIDDEN = {"UnauthorizedOperation", "AccessDenied", "AccessDeniedException"}
_BAD_CREDENTIALS = {
    *("AuthFailure", "InvalidClientTokenId", "UnrecognizedClientException", "RequestExpired"),
    *("ExpiredToken", "ExpiredTokenException", "SignatureDoesNotMatch"),
}
_INVALID_INPUT = (
    *("InvalidAMIID.", "InvalidGroup.", "InvalidGroupId.", "InvalidKeyPair.", "InvalidSubnetID."),
    *("InvalidCapacityReservationId.", "InvalidInstanceType", "InvalidParameter"),
    "InvalidBlockDeviceMapping",
)


class AwsTimeouts(Struct, frozen=True):
    """The `[ec2]` settings of the same names, in seconds. They are stored with each fleet."""

    outage: float
    consistency: float
    shutdown_timeout: float


class Clock:
    """The source of time for all waiting on AWS. `check` may raise to interrupt a wait."""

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
        """Yield at once, then with exponential back-off, and a last time after `limit` seconds."""
        deadline, pause = self.now() + limit, first
        while True:
            yield
            if (left := deadline - self.now()) <= 0:
                return
            self.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, longest)


class AwsError(InfrastructureError):
    """A call to AWS failed. If AWS rejected the user's input, it exits as a usage error."""

    def __init__(self, message: str, code: str = "", *, may_have_acted: bool = False) -> None:
        super().__init__(message)
        self.code = code
        """AWS's error code. Empty if it did not answer."""
        self.may_have_acted = may_have_acted
        """Whether a try got no clear answer, so that AWS may have carried it out."""
        if code.startswith(_INVALID_INPUT):
            self.exit_code = EXIT_USAGE


class Aws:
    """A connection to one AWS region."""

    def __init__(
        self, region: str | None, timeouts: AwsTimeouts, clock: Clock, endpoint: str | None = None
    ) -> None:
        """Set up the client without calling EC2. Raise AwsError if there are no credentials."""
        import boto3  # slow to import
        from botocore.exceptions import BotoCoreError

        self.timeouts, self.clock = timeouts, clock
        try:
            self._session = boto3.Session(region_name=region)
            self.region: str = self._session.region_name or DEFAULT_REGION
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
        """Call a boto3 operation and return its reply, or raise AwsError.

        Unless `once` is set, a call that is throttled or gets no answer is repeated unchanged for
        up to `timeouts.outage` seconds.
        """
        from botocore import exceptions, parsers

        client = self._clients.get(service) or self._client(service, None)
        self._clients[service] = client
        action = f"{service}:{client.meta.method_to_api_mapping[operation]}"
        may_have_acted, code, text = False, "", ""
        for _ in self.clock.tries(0 if once else self.timeouts.outage, longest=20.0):
            try:
                logger.info("calling %s in %s", action, self.region)
                reply = getattr(client, operation)(**parameters)
                logger.info("%s succeeded", action)
                return reply
            except exceptions.ClientError as problem:
                error = problem.response.get("Error", {})
                code, text = (
                    error.get("Code") or "",
                    " ".join((error.get("Message") or "").split())[:_LONGEST_MESSAGE],
                )
                may_have_acted |= code in _SERVER_ERRORS
                if code not in _THROTTLED | _SERVER_ERRORS:
                    message = _explain(action, code, text)
                    logger.info("%s failed: %s", action, code)
                    raise AwsError(message, code, may_have_acted=may_have_acted) from None
            except (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError) as problem:
                code, text = "", str(problem)
            except (
                exceptions.ConnectionError,
                exceptions.HTTPClientError,
                exceptions.IncompleteReadError,
                parsers.ResponseParserError,
            ) as problem:
                may_have_acted, code, text = True, "", str(problem)
            except exceptions.BotoCoreError as problem:
                raise AwsError(f"{action}: {problem}", may_have_acted=may_have_acted) from None
            logger.warning("%s did not get through: %s %s", action, code, text)
        last = ": ".join(filter(None, [code, text]))
        message = f"{action} did not get through in {self.timeouts.outage:g} s: {last}"
        raise AwsError(message, code, may_have_acted=may_have_acted)

    def find(self, operation: str, key: str, filters: dict[str, list[str]]) -> list[Any]:
        """Return the items under `key` from all pages of a Describe call.

        It takes filters and not ids, because an unknown id fails the whole call, while a filter
        just matches nothing.
        """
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
        """Return the instances that match the filters, by id."""
        reservations = self.find("describe_instances", "Reservations", filters)
        return {one["InstanceId"]: one for batch in reservations for one in batch["Instances"]}

    def _client(self, service: str, endpoint: str | None) -> Any:
        from botocore.config import Config

        # botocore's own retries are off: they would not wait on our Clock, and they would repeat
        # capacity errors too.
        once = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=60)
        return self._session.client(service, self.region, endpoint_url=endpoint, config=once)


def _explain(action: str, code: str, text: str) -> str:
    if code in _FORBIDDEN:
        also = ", or one that a launch also needs" if action == "ec2:RunInstances" else ""
        return f"the AWS credentials lack the permission {action}{also} ({code}: {text})"
    if code in _BAD_CREDENTIALS:
        return f"AWS does not accept the credentials ({code}: {text})"
    return f"{action}: {code}: {text}"
