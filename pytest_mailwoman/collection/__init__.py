"""Labelled rows: readers, manifests, groups and audits."""
