# yaml-language-server: $schema=spec.schema.json
# This spec registers no threshold. It shows the scores, and its verdict is always insufficient evidence.
format: 1
name: unregistered
version: v1
baseline: ../examples/models/older
collection: ../golden/v1/selection
countries:
  US:
  FR:
