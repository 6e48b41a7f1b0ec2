# shellcheck shell=bash

download_efa_installer() {
    step "downloading the EFA installer"
    cd "$ROOT/work" || exit
    download "$EFA_INSTALLER_URL" efa-installer.tar.gz
}

check_efa_checksum() {
    step "checking the EFA installer's checksum"
    check_sha256 efa-installer.tar.gz "$EFA_INSTALLER_SHA256" "$EFA_INSTALLER_URL"
    fact efa-installer "verified by its checksum"
}

warn_of_unverified_installer() {
    echo "Warning: this EFA installer is not AWS's. Set install.installer_sha256 to verify it."
    fact efa-installer "not verified"
}

unpack_efa_installer() {
    step "unpacking the EFA installer"
    tar -xf efa-installer.tar.gz || give_up 65 "$EFA_INSTALLER_URL is not an archive"
    cd aws-efa-installer || give_up 1 "$EFA_INSTALLER_URL has no directory aws-efa-installer"
}

# Usage: run_efa_installer FLAG...
run_efa_installer() {
    local profile
    step "running the EFA installer"
    # It installs packages, and the lists of a public image are out of date.
    if grep -qsE '^ID="?(ubuntu|debian)' "$ETC_PATH/os-release"; then update_package_lists; fi
    as_root ./efa_installer.sh "$@" 9>&-
    # Early installers write efa.sh, and later ones zippy_efa.sh.
    for profile in "$ETC_PATH"/profile.d/{zippy_efa,efa}.sh ''; do
        if [[ -f $profile ]]; then break; fi
    done
    [[ $profile ]] || give_up 1 "the EFA installer left no zippy_efa.sh in $ETC_PATH/profile.d"
    set +u
    # shellcheck source=/dev/null
    . "$profile"
    set -u
}
