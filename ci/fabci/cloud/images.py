"""Find the image of an operating system: in an SSM parameter, or among an owner's public images."""

import re
from dataclasses import dataclass

from fabci.cloud.api import Aws
from fabci.config.ec2 import Ec2
from fabci.model.errors import UsageError

_OTHER_WAYS = "Give --ami, or set ec2.parameter"


@dataclass(frozen=True)
class SsmParameter:
    """An SSM parameter that holds the id of an image."""

    name: str

    def find(self, aws: Aws) -> str:
        found = aws.call("get_parameters", "ssm", Names=[self.name])["Parameters"]
        if not found:  # SSM reports no error for a name that does not exist
            raise UsageError(f"SSM has no parameter {self.name} in {aws.region}. {_OTHER_WAYS}")
        return str(found[0]["Value"]).strip()

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class NewestImage:
    """The newest image of an account whose name matches a pattern.

    Anyone can publish an image under any name, so only the owner shows that it is genuine.
    """

    owner: str
    pattern: str
    architecture: str

    def find(self, aws: Aws) -> str:
        wanted = {"name": self.pattern, "architecture": self.architecture, "state": "available"}
        filters = [{"Name": name, "Values": [value]} for name, value in wanted.items()]
        found = aws.call("describe_images", Owners=[self.owner], Filters=filters)["Images"]
        if not found:
            raise UsageError(
                f"the account {self.owner} has no image {self.pattern} for {self.architecture} "
                f"in {aws.region}. {_OTHER_WAYS}"
            )
        # A name has the version and then the date. The date alone would not do, because older
        # minor versions get new images too.
        newest = max(found, key=lambda one: [int(n) for n in re.findall(r"\d+", one["Name"])])
        return str(newest["ImageId"])

    def __str__(self) -> str:
        return f"the newest {self.pattern} of the account {self.owner}"


ImageSource = SsmParameter | NewestImage


def public_images(arch: str) -> dict[str, ImageSource]:
    """Return where the vendors publish their images, by the name of the operating system."""
    amazon, debian = ("arm64", "arm64") if arch == "aarch64" else ("x86_64", "amd64")
    ubuntu = "/aws/service/canonical/ubuntu/server/{}/stable/current/{}/hvm/ebs-{}/ami-id"
    return {
        "al2023": SsmParameter(
            f"/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-{amazon}"
        ),
        "ubuntu2204": SsmParameter(ubuntu.format("22.04", debian, "gp2")),
        "ubuntu2404": SsmParameter(ubuntu.format("24.04", debian, "gp3")),
        "rhel9": NewestImage("309956199498", "RHEL-9.*_HVM-*", amazon),
        "rocky9": NewestImage("792107900819", "Rocky-9-EC2-Base-9.*", amazon),
    }


def image_source(options: Ec2) -> ImageSource:
    """Return where the label's image is. A site's own ec2.parameter applies to every label."""
    name = options.known_images[options.label].os
    public = public_images(options.arch).get(name)
    if public and options.parameter == Ec2().parameter:
        return public
    return SsmParameter(options.parameter.replace("{os}", name).replace("{arch}", options.arch))
