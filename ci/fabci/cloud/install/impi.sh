# shellcheck shell=bash

install_intel_mpi() {
    local home=$ROOT/intel wanted
    step "installing Intel MPI"
    wanted=$(sha256sum <<<"$IMPI_URL $IMPI_SHA256")
    if [[ -f $home/installed && $(<"$home/installed") == "$wanted" ]]; then
        echo "It is installed already."
        return
    fi
    cd "$ROOT/work" || exit
    download "$IMPI_URL" intel-mpi.sh
    [[ ! $IMPI_SHA256 ]] || check_sha256 intel-mpi.sh "$IMPI_SHA256" "$IMPI_URL"
    rm -rf "$home"
    mkdir "$home"
    # The installer refuses what its records in the home directory list as installed.
    HOME=$home bash intel-mpi.sh -s -a --silent --eula accept --install-dir "$home/oneapi" ||
        give_up 65 "Intel MPI's installer ended with exit $?"
    [[ -x $home/oneapi/mpi/latest/bin/mpiexec.hydra ]] ||
        give_up 65 "Intel MPI's installer left no mpiexec.hydra in $home/oneapi/mpi/latest/bin"
    echo "$wanted" >"$home/installed"
}
