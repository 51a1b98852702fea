site_name: pytest-mailwoman
site_description: A release gate for address parsers
theme:
  name: mkdocs
  highlightjs: false  # it would load from another host
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_source: false, show_root_toc_entry: false, show_bases: false, members_order: __all__}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - getting-started.md
  - How to:
      - how-to/draw-real-addresses.md
      - how-to/build-a-collection.md
      - how-to/correct-labels.md
      - how-to/write-a-spec.md
      - how-to/choose-a-checkpoint.md
      - how-to/read-a-failed-run.md
      - how-to/run-in-ci.md
      - how-to/use-many-machines.md
      - how-to/geocoding-claims.md
      - how-to/training-runs.md
      - how-to/gate-mailwoman.md
      - how-to/migrate-earlier-checks.md
      - how-to/judge-an-upgrade.md
      - how-to/use-from-python.md
      - how-to/add-a-parser.md
      - how-to/add-a-transform.md
      - how-to/add-a-check.md
  - Reference:
      - reference/options.md
      - reference/spec.md
      - reference/models.md
      - reference/collections.md
      - reference/registers.md
      - reference/scoring.md
      - reference/relations.md
      - reference/regressions.md
      - reference/geocoding.md
      - reference/earlier-checks.md
      - reference/mailwoman-files.md
      - reference/verdict.md
      - reference/looks.md
      - reference/reports.md
      - reference/page.md
      - reference/bundled-collection.md
      - reference/api.md
  - Explanation:
      - explanation/what-a-pass-means.md
      - explanation/statistics.md
      - explanation/inference.md
      - explanation/speed.md
      - explanation/architecture.md
      - explanation/limits.md
