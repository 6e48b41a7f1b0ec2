# shellcheck shell=bash

# Usage: build_nccl_stack LIBFABRIC, which is absolute or below $ROOT.
# NCCL, its plug-in for libfabric and its tests share a prefix.
build_nccl_stack() {
    local libfabric=$1 prefix=$ROOT/nccl gpu
    local flags=(-j "$(nproc)" CUDA_HOME="$CUDA_PATH")
    [[ $libfabric == /* ]] || libfabric=$ROOT/$libfabric
    [[ -x $CUDA_PATH/bin/nvcc ]] ||
        give_up 65 "GPUDirect needs CUDA, and there is no $CUDA_PATH/bin/nvcc"
    # Code for the host's own GPU builds many times faster than code for every GPU.
    gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0 2>/dev/null) || true
    if [[ $gpu =~ ^[0-9]+\.[0-9]$ ]]; then
        flags+=("NVCC_GENCODE=-gencode=arch=compute_${gpu/./},code=sm_${gpu/./}")
    fi
    # aws-ofi-nccl needs them, and is built after NCCL, which takes minutes.
    gcc -E - <<<'#include <hwloc.h>' &>/dev/null ||
        install_packages "hwloc's headers" libhwloc-dev hwloc-devel hwloc-devel
    rm -rf "$prefix"

    check_out nccl "$NCCL_SOURCE" "$NCCL_REF"
    step "building nccl"
    make "${flags[@]}" src.build
    make "${flags[@]}" PREFIX="$prefix" src.install

    check_out aws-ofi-nccl "$AWS_OFI_NCCL_SOURCE" "$AWS_OFI_NCCL_REF"
    step "building aws-ofi-nccl"
    autotools "$prefix" --with-libfabric="$libfabric" --with-nccl="$prefix" \
        --with-cuda="$CUDA_PATH" --disable-tests --disable-werror

    check_out nccl-tests "$NCCL_TESTS_SOURCE" "$NCCL_TESTS_REF"
    step "building nccl-tests"
    make "${flags[@]}" MPI=1 MPI_HOME="$OMPI_PATH" NCCL_HOME="$prefix" src.build
    mkdir -p "$prefix/bin"
    cp build/*_perf "$prefix/bin"
}
