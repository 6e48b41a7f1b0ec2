# shellcheck shell=bash

# The key comes from the same server as the installer, so only its fingerprint is trusted. It is
# read as a keyring, because importing it needs gpg-agent, which Amazon Linux 2023 lacks.
check_efa_signature() {
    local status gpg=(gpg --batch --no-options --homedir "$ROOT/work/gnupg")
    local valid="VALIDSIG [^"$'\n'"]* $EFA_KEY_FINGERPRINT("$'\n'"|$)"
    have gpg || install_packages gpg gnupg gnupg2 gpg2
    step "checking the EFA installer's signature"
    (download "$EFA_INSTALLER_URL.sig" efa-installer.sig) ||
        give_up 65 "cannot download $EFA_INSTALLER_URL.sig. Set install.installer_sha256 to do without"
    download "$EFA_KEY_URL" efa-installer.key
    mkdir -m 700 gnupg
    "${gpg[@]}" --dearmor <efa-installer.key >gnupg/efa.gpg ||
        give_up 65 "$EFA_KEY_URL is not a key"
    status=$("${gpg[@]}" --no-default-keyring --keyring "$ROOT/work/gnupg/efa.gpg" \
        --status-fd 1 --verify efa-installer.sig efa-installer.tar.gz) || status=
    # gpg escapes what it quotes from the key, so no line of its status can be forged.
    [[ $'\n'$status =~ $'\n'"[GNUPG:] "$valid && $status != *REVKEYSIG* ]] ||
        give_up 65 "$EFA_INSTALLER_URL is not signed by AWS's key $EFA_KEY_FINGERPRINT"
    fact efa-installer "verified by its signature"
}
