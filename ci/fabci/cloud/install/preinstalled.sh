# shellcheck shell=bash

# The suites need libfabric and fabtests in one prefix. The files are copied and not linked, because
# links out of the prefix would dangle in the controller's copy of it.
copy_libfabric() {
    local from=$LIBFABRIC_INSTALL_PATH to=$ROOT/libfabric library file
    step "copying the installed libfabric"
    [[ $from == /* ]] || from=$HOME/$from
    [[ ! $from -ef $to ]] || give_up 1 "install.libfabric_path is $to, which this script replaces"
    for library in "$from"/{lib64,lib,lib/*}/libfabric.so.1 ''; do
        if [[ -f $library ]]; then break; fi
    done
    [[ $library ]] || give_up 1 "$from has no libfabric.so.1"
    for file in bin/fi_info include/rdma/fabric.h; do
        [[ -f $from/$file ]] || give_up 1 "$from has no $file"
    done
    rm -rf "$to"
    mkdir -p "$to"/{bin,include,lib}
    cp -L "$library" "$to/lib"
    ln -s libfabric.so.1 "$to/lib/libfabric.so"
    cp -RL "$from/include/rdma" "$to/include"
    if [[ -d ${library%/*}/libfabric ]]; then cp -RL "${library%/*}/libfabric" "$to/lib"; fi
    for file in "$from"/bin/fi_{info,pingpong,strerror}; do
        if [[ -f $file ]]; then cp -L "$file" "$to/bin"; fi
    done
    chmod -R u+w "$to"
}

# Newer fabtests do not compile against an older libfabric.
fetch_matching_fabtests() {
    local output api='libfabric api: ([0-9]+\.[0-9]+)'
    if [[ $FABTESTS_REF ]]; then
        check_out libfabric "$REPOSITORY" "$FABTESTS_REF"
        return
    fi
    step "asking libfabric for its version"
    output=$(LD_LIBRARY_PATH=$ROOT/libfabric/lib "$ROOT/libfabric/bin/fi_info" --version)
    printf '%s\n' "$output"
    [[ $output =~ $api ]] || give_up 1 "fi_info names no version. Set install.fabtests_ref"
    check_out libfabric "$REPOSITORY" "v${BASH_REMATCH[1]}.x" "$LIBFABRIC_REF"
}
