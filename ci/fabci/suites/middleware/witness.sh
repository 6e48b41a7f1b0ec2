# Usage: sh witness.sh PREFIX PROGRAM [ARGUMENT]...
#
# Runs one rank, and then prints lines of the form "fabci: a rank on HOST VERB DETAIL":
#
#   used    The library that the dynamic loader bound its fi_getinfo to. That also works for a
#           libfabric opened with dlopen, and it notices when the right library is loaded but
#           shadowed by a copy that is built into the MPI.
#   had     A variable whose value is not the one in FABCI_WITNESS_SWITCHES (NAME=VALUE words).
#   called  A function that creates an MPI window, which the program has called.
#   linked  Such a function that was bound in advance, and so may or may not have been called.
#   moved   The bytes that libfabric's trace hook saw. FABCI_WITNESS_TRACE turns that hook on.
prefix=$1
shift
trace=$(mktemp -d "${FABCI_WITNESS_DIR:-/tmp}/trace.XXXXXX" 2>/dev/null || mktemp -d) || exit
trap 'rm -rf "$trace"' EXIT
trap 'exit 143' TERM
ulimit -c 0

# Rank 0 of Open MPI writes down the parameters in force, wherever they were set. Version 4.1 crashes
# doing so if it has unloaded the mtl ofi, so with another pml or mtl only the variables are read.
case $FABCI_WITNESS_SWITCHES:$OMPI_MCA_pml:$OMPI_MCA_mtl:$OMPI_MCA_mpi_show_mca_params in
*OMPI_MCA_*:cm:ofi:)
    export OMPI_MCA_mpi_show_mca_params=all OMPI_MCA_mpi_show_mca_params_file="$trace/mca"
    ;;
esac

run() { LD_DEBUG=bindings,libs LD_DEBUG_OUTPUT=$trace/ld "$@"; }
if [ -n "$FABCI_WITNESS_TRACE" ] && [ -z "$FI_HOOK$FI_LOG_LEVEL$FI_LOG_PROV$FI_LOG_SUBSYS" ]; then
    export FI_HOOK=trace FI_LOG_LEVEL=trace FI_LOG_SUBSYS=fabric,ep_data
    { { run "$@" 2>&1 >&3 3>&-; echo $? >"$trace/status"; } | {
        unset LD_PRELOAD
        tee "$trace/hook" | LC_ALL=C grep -av --line-buffered '^libfabric:[0-9]*:.*<\(trace\|warn\)> '
    } >&2; } 3>&1
    read -r status <"$trace/status" || status=1
else
    run "$@"
    status=$?
fi

unset LD_PRELOAD
export LC_ALL=C
rank="fabci: a rank on $(uname -n)"
grep -ahiE -e "symbol .(fi_getinfo|p?mpi_win_(allocate|create)[a-z0-9_]*)'" \
    -e 'calling init: .*-fi\.so|transferring control: ' "$trace"/ld.* >"$trace/found" 2>/dev/null

report_library() {
    sed -n -e 's/.*calling init: /provider /p' \
        -e "s/.* to \(.*\) \[[0-9]*\]: .*fi_getinfo'.*/library \1/p" "$trace/found" | {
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
        echo "$rank used $finding"
    }
}

report_switches() {
    for switch in $FABCI_WITNESS_SWITCHES; do
        name=${switch%%=*}
        eval "value=\$$name"
        if [ -f "$trace/mca" ] && line=$(grep "^${name#OMPI_MCA_}=" "$trace/mca"); then
            value=${line#*=}
            value=${value%% (*}
        fi
        [ "$name=$value" = "$switch" ] || printf '%s had %s=%s\n' "$rank" "$name" "$value"
    done
}

# The loader binds a program's function at its first call, unless it has done so before the start.
# What the MPI library binds to itself says nothing about the program.
report_windows() {
    case $FABCI_WITNESS_SWITCHES in *OMPI_MCA_osc=*) ;; *) return ;; esac
    while read -r process line; do
        case $line in
        "transferring control: "*) program="$process binding file ${line#*: } [" ;;
        *fi_getinfo\'* | *_keyval* | *_errhandler* | "calling init: "*) ;;
        *)
            verb=linked symbol=${line##*\`} user=${line#binding file }
            case $line in *"] to ${user%% \[*} ["*) continue ;; esac
            case "$process $line" in "${program:-none}"*) verb=called ;; esac
            echo "$rank $verb ${symbol%%\'*}"
            ;;
        esac
    done <"$trace/found"
}

# A utility provider and the core provider below it both log a transfer, so only one is counted.
report_transfers() {
    grep -aqs 'Installing trace hook' "$trace/hook" || return
    provider='[^:]*'
    grep -aq ':ofi_rx[md]:fabric:hook_trace' "$trace/hook" && provider='ofi_rx[md]'
    grep -aE ":$provider:ep_data:trace_t?(send|inject|read|write)" "$trace/hook" |
        sed -n 's/.* len \([0-9][0-9]*\) .*/\1/p' | {
        bytes=0
        while read -r length; do bytes=$((bytes + length)); done
        echo "$rank moved $bytes bytes"
    }
}

# One write keeps these lines apart from those of other ranks.
printf '%s\n' "$(report_library; report_switches; report_windows; report_transfers)" >&2
exit "$status"
