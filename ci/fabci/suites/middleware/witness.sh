# Usage: sh witness.sh PREFIX PROGRAM [ARGUMENT]...
#
# Runs one rank, and then prints which library the dynamic loader bound its fi_getinfo to.
# That also works for a libfabric opened with dlopen, and it notices when the right library is
# loaded but shadowed by a copy that is built into the MPI.
prefix=$1
shift
trace=$(mktemp -d "${FABCI_WITNESS_DIR:-/tmp}/trace.XXXXXX" 2>/dev/null || mktemp -d) || exit
trap 'rm -rf "$trace"' EXIT
trap 'exit 143' TERM
ulimit -c 0

LD_DEBUG=bindings,libs LD_DEBUG_OUTPUT=$trace/ld "$@"
status=$?

unset LD_PRELOAD
LC_ALL=C grep -ahE "symbol .fi_getinfo'|calling init: .*-fi\.so" "$trace"/ld.* 2>/dev/null |
    sed -e 's/.*calling init: /provider /' -e 's/.* to \(.*\) \[[0-9]*\]: .*/library \1/' | {
    finding="no libfabric"
    while read -r kind path; do
        for own in "$prefix"/lib/*/libfabric.so.1 "$prefix"/lib*/libfabric.so.1 \
            "$prefix"/lib/*/libfabric/*-fi.so "$prefix"/lib*/libfabric/*-fi.so ""; do
            [ "$path" -ef "$own" ] && break
        done
        case $kind:$own:$finding in
        library::* | provider::no* | provider::the*) finding="another $kind: $path" ;;
        library:*:no*) finding="the libfabric under test" ;;
        esac
    done
    echo "fabci: a rank on $(uname -n) used $finding" >&2
}
exit $status
