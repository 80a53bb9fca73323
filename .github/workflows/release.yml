name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-22.04  # Wheels need a glibc at least as new as their builder's.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
            3.13
            3.14
            3.11
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  image:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Make room for vLLM's image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - run: docker build -f deploy/Dockerfile -t "agspec:$GITHUB_REF_NAME" .
      - run: docker run --rm --entrypoint agspec "agspec:$GITHUB_REF_NAME" --version
