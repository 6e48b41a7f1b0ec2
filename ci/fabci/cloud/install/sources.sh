# shellcheck shell=bash

install_build_tools() {
    local tool lacking='' common='git make gcc autoconf automake libtool'
    for tool in git make gcc g++ autoreconf automake libtoolize; do
        have "$tool" || lacking+=" $tool"
    done
    [[ $lacking ]] || return 0
    install_packages "${lacking# }" "$common g++" "$common gcc-c++" "$common gcc-c++"
}

quiet_git() { GIT_TERMINAL_PROMPT=0 GIT_HTTP_LOW_SPEED_LIMIT=1 GIT_HTTP_LOW_SPEED_TIME=60 git "$@"; }

list_refs() { quiet_git ls-remote -- "$1" HEAD 'refs/heads/*' 'refs/tags/*' "$2" >.git/fabci-refs; }

# Usage: find_ref URL NAME. Sets REF to the full name of a branch, tag or ref, if there is one.
find_ref() {
    local name
    retry "$1" list_refs "$1" "$2"
    for REF in "refs/heads/$2" "refs/tags/$2" "$2"; do
        while read -r _ name; do
            if [[ $name == "$REF" ]]; then return; fi
        done <.git/fabci-refs
    done
    REF=
}

# Usage: check_out NAME URL WANTED [INSTEAD]. Enters the new directory $ROOT/work/NAME.
check_out() {
    local name=$1 url=$2 wanted=$3 commit=FETCH_HEAD
    step "fetching $name"
    git init -q "$ROOT/work/$name"
    cd "$ROOT/work/$name" || exit
    find_ref "$url" "$wanted"
    if [[ ! $REF && ${4-} ]]; then
        printf 'There is no %s. Taking %s.\n' "$wanted" "$4"
        wanted=$4
        find_ref "$url" "$wanted"
    fi
    if [[ $REF ]]; then
        retry "$url" quiet_git fetch -q --depth 1 -- "$url" "$REF"
    elif [[ $wanted =~ ^[0-9a-f]{7,64}$ ]]; then
        commit=$wanted
        retry "$url" quiet_git fetch -q -- "$url" '+refs/heads/*:refs/remotes/origin/*' \
            ${PULL_REQUEST_ID:+"+refs/pull/$PULL_REQUEST_ID/*:refs/remotes/pull/*"}
    fi
    commit=$(git rev-parse -q --verify "$commit^{commit}") || give_up 1 "$url has no $wanted"
    git checkout -q "$commit"
    fact "$name" "$commit"
}

# Usage: autotools PREFIX FLAG...
autotools() {
    local prefix=$1
    shift
    [[ -x configure ]] || ./autogen.sh
    ./configure --prefix="$prefix" --libdir="$prefix/lib" "$@"
    make -j "$(nproc)"
    make install
}
