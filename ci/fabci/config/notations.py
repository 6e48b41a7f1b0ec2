"""The types of settings' values."""

from typing import Annotated

from msgspec import Meta

# `notation` tells `fabci.config.schema` how to read a value that is given as text.
Duration = Annotated[float, Meta(extra={"notation": "duration"})]
FilePath = Annotated[str, Meta(min_length=1, extra={"notation": "path"})]
Location = Annotated[str, Meta(min_length=1, extra={"notation": "path or URL"})]
Program = Annotated[str, Meta(min_length=1, extra={"notation": "program"})]
Regex = Annotated[str, Meta(extra={"notation": "regex"})]
Sha256 = Annotated[str, Meta(extra={"notation": "sha256"})]
PortRange = Annotated[str, Meta(extra={"notation": "ports"})]
Size = Annotated[str, Meta(extra={"notation": "size"})]
Names = Annotated[list[str], Meta(extra={"notation": "commas"})]
Words = Annotated[list[str], Meta(extra={"notation": "words"})]
Environment = Annotated[dict[str, str], Meta(extra={"notation": "environment"})]
Pairs = Annotated[dict[str, str], Meta(extra={"notation": "pairs"})]
HostList = Annotated[str, Meta(extra={"notation": "hosts"})]
CommandLine = Annotated[str, Meta(extra={"notation": "command"})]
Plugins = Annotated[
    list[Annotated[str, Meta(min_length=1, extra={"notation": "plug-in"})]],
    Meta(extra={"notation": "commas"}),
]
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
