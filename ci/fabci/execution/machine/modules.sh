# Loads environment modules and a Spack environment into the shell that runs this, which may be on
# a batch node, on an SSH host or in a container. A function that fails says why and returns 1.

_lacks() { echo "$*" >&2; return 1; }

# A login shell has the module system set up, but the shell of an ssh command may not.
_find_module_tool() {
    [ -n "${MODULEPATH-}" ] || for _file in /etc/profile.d/*module*.sh /etc/profile.d/*lmod*.sh; do
        [ ! -r "$_file" ] || . "$_file" >/dev/null 2>&1
    done
    for _tool in "${LMOD_CMD-}" "${MODULES_CMD-}" "$(command -v modulecmd)" \
        /usr/share/lmod/lmod/libexec/lmod; do
        [ ! -f "$_tool" ] || return 0
    done
    _lacks "neither Environment Modules nor Lmod is installed"
}

_module() {
    _code=$("$_tool" sh "$@") && _worked=yes || _worked=
    eval "$_code" >&2 && [ -n "$_worked" ]
}

# Exit codes differ between versions, so success is judged by the list of loaded modules.
_load_module() {
    case $1 in "" | -*) _lacks "\"$1\" is not the name of a module"; return ;; esac
    _find_module_tool || return
    case $1 in /*) [ ! -d "$1" ] || { _module use "$1"; return; } ;; esac
    _before=${LOADEDMODULES-}
    _module load "$1" && _is_alias=yes || _is_alias=
    case :${LOADEDMODULES-}: in *:"${1%/}"[:/]*) return 0 ;; esac
    # An alias loads modules of other names. Lmod also takes the start of a name for the whole.
    _rest=${LOADEDMODULES-}: _added=
    while _one=${_rest%%:*} _rest=${_rest#*:}; [ -n "$_one" ]; do
        case :$_before: in *:"$_one":*) continue ;; esac
        case $_one in "$1"*) _is_alias= ;; *) _added=yes ;; esac
    done
    [ -n "$_is_alias" ] && [ -n "$_added" ] || _lacks "the module $1 cannot be loaded"
}

_unload_module() { _find_module_tool && { _module unload "$1" || true; }; }

# FABCI_SPACK_LOCK goes into the key of a build, as an environment's paths outlast its packages.
_activate_spack() {
    _spack=${SPACK_ROOT-}/bin/spack
    [ -n "${SPACK_ROOT-}" ] || _spack=$(command -v spack) ||
        _lacks "spack is not on PATH. Set SPACK_ROOT, or load a module that provides it" || return
    _code=$("$_spack" env activate --sh -- "$1") && eval "$_code" >&2 && [ -d "${SPACK_ENV-}" ] ||
        _lacks "the Spack environment $1 cannot be activated" || return
    FABCI_SPACK_LOCK=$(cat "$SPACK_ENV/spack.lock" 2>/dev/null | cksum)
    export FABCI_SPACK_LOCK
}
