name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    # The tests install Debian's packages, and need a /tmp that can hold an upper.
    container:
      image: rust:1.95-bookworm
      options: --privileged --volume /tmp
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Let plain users have user namespaces on this throwaway machine
        run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: ci/test

  macos-link:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends llvm
      - run: ci/macos-link

  macos:
    strategy:
      fail-fast: false
      matrix:
        # The second is the image with macOS 27.
        image: [macos-26, xcode-27]
    runs-on: ${{ matrix.image }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Check the macFUSE build
        run: cargo clippy --locked --no-default-features -- -D warnings
      - run: cargo build --locked
      - run: cargo build --locked --package plyfs-virtiofs
      - run: target/debug/plyfs doctor --self-test
