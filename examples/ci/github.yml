name: Release gate

on: [pull_request, workflow_dispatch]

env:
  # Edit CANDIDATE and SPEC.
  CANDIDATE: examples/models/newer
  SPEC: release_specs/example.yaml
  MW_CACHE_DIR: .mw-cache

jobs:
  # A pull request runs a trial on the spec's `selection` rows. The deciding rows stay unread.
  trial:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - uses: actions/setup-node@v6 # fetches a baseline that is written as npm:...
        with:
          node-version: "26"
      # List pytest-mailwoman in requirements.txt, by the path of its wheel or by its git URL.
      - run: pip install -r requirements.txt
      - uses: actions/cache/restore@v6
        with:
          path: .mw-cache
          key: mailwoman-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: mailwoman-
      - run: pytest --mw-candidate="$CANDIDATE" --mw-spec="$SPEC" --mw-stage=selection --mw-no-look --junitxml=mw-report/junit.xml
      - if: always()
        run: test ! -f mw-report/summary.md || cat mw-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/cache/save@v6
        with:
          path: .mw-cache
          key: mailwoman-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: mw-report
          path: mw-report

  # Someone starts a confirmation on purpose. It spends a look, and commits that whether it passes or fails.
  confirm:
    if: github.event_name == 'workflow_dispatch' && github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    concurrency: release-confirmation
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.ref }} # the branch as it is now, with the look of any job that this one waited for
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - uses: actions/setup-node@v6 # fetches a baseline that is written as npm:...
        with:
          node-version: "26"
      - run: pip install -r requirements.txt
      - uses: actions/cache/restore@v6
        with:
          path: .mw-cache
          key: mailwoman-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: mailwoman-
      - name: Check that a look can be recorded, and would not be wasted
        run: |
          git config user.name "Release gate"
          git config user.email "release-gate@example.invalid"
          git pull --ff-only
          mw-eval plan "$SPEC" --candidate "$CANDIDATE"
          paths=$(mw-eval ledger "$SPEC" --all)
          # This fails if the ledger is outside the repository.
          echo "$paths" | git add --dry-run --force --ignore-missing --pathspec-from-file=-
          # Only a real push runs the server's hooks and branch protection.
          git commit --allow-empty --only --message "Start a confirmation"
          git push
          echo "$paths" > .ledger-paths
      - run: pytest --mw-candidate="$CANDIDATE" --mw-spec="$SPEC" --junitxml=mw-report/junit.xml
      - name: Record the look, if there was one
        if: always()
        run: |
          push_look() { git pull --rebase --autostash && git push; }
          if test -f .ledger-paths; then
            git reset --quiet
            while read -r path; do test ! -f "$path" || git add --force "$path"; done < .ledger-paths
            git diff --cached --quiet || git commit --message "Record a look"
            if ! git diff --quiet HEAD~ HEAD; then # without a look, HEAD is the empty commit
              git format-patch -1 --output-directory mw-report
              if ! { push_look || push_look || push_look; }; then
                git rebase --abort || true
                echo "The look is not in the remote ledger. Apply mw-report/*.patch with 'git am --3way', and push it."
                rm .ledger-paths
                exit 1
              fi
            fi
            rm .ledger-paths
          fi
      - run: mw-eval verify mw-report/verdict.json --candidate "$CANDIDATE" --spec "$SPEC"
      - if: always()
        run: test ! -f mw-report/summary.md || cat mw-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/cache/save@v6
        with:
          path: .mw-cache
          key: mailwoman-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: mw-report
          path: mw-report
