# Copy to .github/workflows/fabci-upstream.yml in any repository.
# Each night it runs the shipped pipelines on the main branches of libfabric and UCX, so that you
# learn of a change upstream that your fabci does not follow before you move to it.
# The repository variable CI_IMAGE names your build of fabci's image.
name: fabci on upstream

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  upstream:
    name: ${{ matrix.project }} ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 350
    container:
      image: ${{ vars.CI_IMAGE }}
      options: --user root --init --shm-size 4g
    strategy:
      fail-fast: false
      matrix:
        # `job` is a pattern for the pipeline's jobs. What they need runs too.
        include:
          - { project: libfabric, owner: ofiwg, name: tests, job: "fabtests*" }
          - { project: libfabric, owner: ofiwg, name: checks, job: "*(gcc)" }
          - { project: ucx, owner: openucx, name: tests-0, job: "tests(*-0)" }
          - { project: ucx, owner: openucx, name: tests-1, job: "tests(*-1)" }
          - { project: ucx, owner: openucx, name: tests-2, job: "tests(*-2)" }
          - { project: ucx, owner: openucx, name: tests-3, job: "tests(*-3)" }
          - { project: ucx, owner: openucx, name: wire-compat, job: "wire-compat(v1.18.x)" }
          - { project: ucx, owner: openucx, name: distcheck, job: distcheck }
    env:
      PROJECT: ${{ matrix.project }}
      JOB: ${{ matrix.job }}
      FABCI_SOURCE: upstream
    steps:
      # Your fabci.toml, if you have one, holds the known failures.
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ matrix.owner }}/${{ matrix.project }}
          path: upstream
          persist-credentials: false
      - name: Let git read a checkout that the runner owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE/upstream"
      # Nobody waits for this run, so an infrastructure error fails it too.
      - name: Run
        timeout-minutes: 340
        run: FABCI_PROJECT=$PROJECT exec fabci run-pipeline --use "$PROJECT" --job "$JOB"
      # fabci only warns of these, and nobody reads the log of a run that has passed.
      - name: Fail for what fabci does not understand
        run: |
          python3 - <<'END'
          import sys
          from xml.etree import ElementTree

          found = set()
          for suite in ElementTree.parse("fabci-out/junit.xml").iter("testsuite"):
              found |= {one.get("value") for one in suite.findall("*/*[@name='not_understood']")}
              if "ucx.not-replaced" in suite.get("name"):
                  found |= {one.get("message") for one in suite.iter("skipped")}
          new = [text for text in found if not text.startswith("fabci has no replacement for")]
          sys.exit("\n".join(sorted(new)) or None)
          END
      - name: Clean up
        if: always()
        run: fabci cleanup
      - name: Publish junit.xml, report.html and the logs
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: results-${{ matrix.project }}-${{ matrix.name }}
          path: fabci-out
          overwrite: true
