"""Prints the image's Debian packages: all that fabci knows of, less those of its own tests."""

from fabci.execution.machine.packages import PACKAGES

LEFT_OUT = {
    *("chromium", "chromium-driver", "fonts-dejavu-core"),
    *("buildah", "groovy", "mmdebstrap", "ruby", "shellcheck", "zsh"),
}

if __name__ == "__main__":
    print(*(need.package for need in PACKAGES if need.package not in LEFT_OUT))
