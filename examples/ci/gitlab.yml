.release-gate:
  # This image has no Node.js. If a model is written as npm:..., use an image that also has Node.js 26 and npm.
  image: python:3.14
  variables:
    # Edit CANDIDATE and SPEC.
    CANDIDATE: examples/models/newer
    SPEC: release_specs/example.yaml
    MW_CACHE_DIR: .mw-cache
  cache:
    key: mailwoman
    paths: [.mw-cache]
    when: always
  before_script:
    - pip install -r requirements.txt
  artifacts:
    when: always
    paths: [mw-report]
    reports:
      junit: mw-report/junit.xml

trial:
  extends: .release-gate
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - pytest --mw-candidate="$CANDIDATE" --mw-spec="$SPEC" --mw-stage=selection --mw-no-look --junitxml=mw-report/junit.xml

# The job's token must be allowed to push to the default branch.
confirm:
  extends: .release-gate
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      when: manual
  resource_group: release-confirmation
  script:
    # Check that a look can be recorded, and would not be wasted.
    - |
      git config user.name "Release gate"
      git config user.email "release-gate@example.invalid"
      git pull --ff-only origin "$CI_COMMIT_BRANCH"
      mw-eval plan "$SPEC" --candidate "$CANDIDATE"
      paths=$(mw-eval ledger "$SPEC" --all)
      # This fails if the ledger is outside the repository.
      echo "$paths" | git add --dry-run --force --ignore-missing --pathspec-from-file=-
      # Only a real push runs the server's hooks and branch protection.
      git commit --allow-empty --only --message "Start a confirmation"
      git push origin "HEAD:$CI_COMMIT_BRANCH"
      echo "$paths" > .ledger-paths
    - pytest --mw-candidate="$CANDIDATE" --mw-spec="$SPEC" --junitxml=mw-report/junit.xml || gate_status=$?
    - &record-look |
      push_look() { git pull --rebase --autostash origin "$CI_COMMIT_BRANCH" && git push origin "HEAD:$CI_COMMIT_BRANCH"; }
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
    - test "${gate_status:-0}" = 0
    - mw-eval verify mw-report/verdict.json --candidate "$CANDIDATE" --spec "$SPEC"
  # This records the look of a cancelled job. It cannot fail a job, so `script` records the look too.
  after_script:
    - *record-look
