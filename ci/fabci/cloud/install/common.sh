# shellcheck shell=bash
# The whole script must work with bash 4.2 and git 1.8, which RHEL 7 has. fabci reads the lines of
# output that start with "fabci:".

step() {
    STEP=$1
    printf 'fabci: now %s\n' "$STEP"
}

fact() { printf 'fabci: %s is %s\n' "$1" "$2"; }

have() { command -v "$1" >/dev/null; }

# Takes the credentials and the query out of URLs.
redact() { sed -E -e 's,(://)[^/[:space:]]*@,\1,g' -e 's,(://[^?[:space:]]*)[?][^[:space:]]*,\1,g'; }

# Usage: give_up CODE REASON. CODE is 65 for a fault of the machine or the network, and 1 for a
# fault of the software that is being installed.
give_up() {
    trap - EXIT
    printf '\nfabci: failed: %s\n' "${2//$'\n'/ }" | redact >&2
    exit "$1"
}

as_root() {
    if have sudo; then
        sudo -n "$@"
    elif ((EUID == 0)); then
        "$@"
    else
        give_up 65 "$STEP needs root, and there is no sudo"
    fi
}

# Usage: retry WHAT COMMAND...
retry() {
    local what=$1 attempt output
    local fatal='(ERROR|error:|occurred) \(?4(0[0-79]|1[0-9])|No such file|not appear to be a git'
    shift
    for ((attempt = 1; ; attempt++)); do
        if output=$(LC_ALL=C "$@" 2>&1); then return; fi
        output=$(redact <<<"$output")
        printf 'Attempt %s of %s failed: %s\n' "$attempt" "$ATTEMPTS" "$output"
        if ((attempt >= ATTEMPTS)) || [[ $output =~ $fatal ]]; then
            give_up 65 "cannot download $what: ${output:0:300}"
        fi
        sleep "$PAUSE"
    done
}

# curl and wget read the URL from standard input, because any user can see their arguments.
get() {
    local url=$1 file=$2
    case $url in
    file://*)
        url=${url#file://}
        url=${url//\\/%5c}
        cp -- "$(printf %b "${url//%/\\x}")" "$file"
        ;;
    s3://*) aws s3 cp --only-show-errors "$url" "$file" ;;
    *)
        if have curl; then
            sed -e 's/[\\"]/\\&/g' -e 's/.*/url = "&"/' <<<"$url" |
                curl --config - --globoff --fail --location --silent --show-error \
                    --connect-timeout 30 --speed-limit 1 --speed-time 60 --output "$file"
        else
            wget --input-file - --no-verbose --tries 1 --timeout 60 -O "$file" <<<"$url"
        fi
        ;;
    esac
}

# Usage: download URL FILE
download() {
    [[ $1 == file://* || $1 == s3://* ]] || have curl || have wget ||
        give_up 65 "cannot download $1: there is neither curl nor wget"
    retry "$1" get "$1" "$2"
}

# Usage: check_sha256 FILE CHECKSUM URL
check_sha256() {
    [[ $(sha256sum <"$1") == "$2 "* ]] || give_up 65 "$3 does not have the checksum $2"
}

update_package_lists() { retry "the list of packages" as_root apt-get update; }

# Usage: install_packages WHAT APT DNF ZYPPER. Each of the last three is a list of packages.
install_packages() {
    local manager packages
    step "installing packages for $1"
    if have apt-get; then
        read -ra packages <<<"$2"
        update_package_lists
        # A new instance may still be installing its own updates.
        retry packages as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get -o DPkg::Lock::Timeout=300 install -y "${packages[@]}"
        return
    fi
    for manager in dnf yum zypper; do
        if have "$manager"; then
            read -ra packages <<<"$3"
            [[ $manager != zypper ]] || read -ra packages <<<"$4"
            retry packages as_root "$manager" install -y "${packages[@]}"
            return
        fi
    done
    give_up 65 "it lacks $1, and has none of apt-get, dnf, yum and zypper"
}

# Sets ROOT and creates an empty $ROOT/work. Refuses a directory that holds files, unless an earlier
# run of this script has marked it.
begin() {
    step "preparing its directory"
    trap 'give_up 1 "exit $? while $STEP"' EXIT
    cd || exit
    [[ $DIRECTORY == /* ]] || DIRECTORY=$HOME/$DIRECTORY
    [[ $DIRECTORY != *[^[:alnum:]/._+@-]* ]] ||
        give_up 1 "autotools cannot build in $DIRECTORY. Set install.directory to a plainer path"
    mkdir -p "$DIRECTORY"
    cd "$DIRECTORY" || exit
    ROOT=$PWD
    [[ -z $(ls -A) || -e .fabci-install ]] ||
        give_up 1 "$ROOT holds other files. Set install.directory to a new directory"
    exec 9>>.fabci-install
    if have flock; then flock 9; fi # hosts may share the directory
    rm -rf work
    mkdir work
    fact directory "$ROOT"
}

finish() {
    trap - EXIT
    fact installation complete
}
