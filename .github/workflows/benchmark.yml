name: Benchmark

on:
  push:
    branches: [main]
  workflow_dispatch:

# Each run adds to the history of the one before.
concurrency: benchmark

permissions:
  contents: read

jobs:
  measure:
    runs-on: ubuntu-24.04
    container:
      image: rust:1.95-bookworm
      options: --privileged --volume /tmp
    timeout-minutes: 60
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - name: Make a plain user who has user namespaces and FUSE
        run: |
          ci/setup
          apt-get update --quiet
          apt-get install --quiet --yes --no-install-recommends npm
          echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
          chmod 666 /dev/fuse
          useradd --create-home bench
          chown -R bench: .
      - name: Measure, and add the run to the history
        run: runuser -u bench -- bench/publish site --rounds 5
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - id: pages
        uses: actions/deploy-pages@v4
      - name: Fail on a regression
        run: runuser -u bench -- bench/history check --history site/history.jsonl
