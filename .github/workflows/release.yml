name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install --yes --no-install-recommends dpkg-dev jq llvm python3-venv
      - run: packaging/build
      - run: packaging/macos/build "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist

  try-on-macos:
    needs: build
    runs-on: xcode-27
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: tar -xf plyfs-*-aarch64-macos.tar.gz --strip-components 1
      - run: ruby -c plyfs.rb
      - run: bin/plyfs doctor --self-test

  publish:
    needs: try-on-macos
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag ./*
        env:
          GH_TOKEN: ${{ github.token }}
