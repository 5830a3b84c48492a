#!/bin/bash
# Fills the current folder with the programs and inputs of the rows that are named.
# Usage: prepare.sh NAME...
set -euo pipefail
here=$(dirname "$0")

cp "$here/work.sh" .
for program in syscalls threads scale; do
    cc -O2 -Wall -pthread -o "$program" "$here/$program.c"
done
mkdir -p a/b/c/d
head -c 4096 /dev/zero >a/b/c/d/file

prepare_gcc() {
    mkdir c
    for unit in {1..16}; do
        printf '#include <%s.h>\n' stdio stdlib string unistd pthread >"c/unit$unit.c"
        echo "int unit$unit(char *text) { return printf(\"%zu\", strlen(text)); }" >>"c/unit$unit.c"
    done
}

prepare_sqlite() {
    echo 'create table rows(number);' >commits.sql
    printf 'insert into rows values(%d);\n' {1..4000} >>commits.sql
}

# Thirty of the packages that come with npm, and that depend on no others.
prepare_npm() {
    local program manifest folder
    program=$(readlink -f "$(command -v npm)")
    mkdir npm
    for manifest in $(grep -L '"dependencies"' "${program%/bin/*}"/node_modules/*/package.json | sed 30q); do
        folder=${manifest%/*}
        tar -C "$folder" --transform 's/^\./package/' -czhf "npm/${folder##*/}.tgz" .
    done
}

# A program and the four libraries that it uses.
prepare_cargo() {
    ln -s "$(rustc --print sysroot)" toolchain
    crate() {
        mkdir -p "$1/src"
        printf '[package]\nname = "%s"\nversion = "1.0.0"\nedition = "2021"\n' "${1##*/}" >"$1/Cargo.toml"
    }
    crate rust
    printf '[workspace]\n[dependencies]\n' >>rust/Cargo.toml
    for part in part{1..4}; do
        crate "rust/$part"
        echo "$part = { path = \"$part\" }" >>rust/Cargo.toml
        echo 'pub fn run() { println!("{:?}", std::env::vars().collect::<Vec<_>>()) }' >"rust/$part/src/lib.rs"
    done
    echo "fn main() { $(printf 'part%d::run(); ' {1..4})}" >rust/src/main.rs
}

for name; do
    if declare -F "prepare_$name" >/dev/null; then "prepare_$name"; fi
done
