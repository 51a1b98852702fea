"""The sizes past which input is refused. `docs/explanation/limits.md` states them for users."""

MIB = 1024 * 1024

ADDRESS_CHARACTERS = 2_000
ROWS = 5_000_000
WORKBOOK_ROWS = 1_048_576
LINE_BYTES = 1 * MIB
DATA_FILE_BYTES = 2048 * MIB
YAML_BYTES = 2 * MIB
YAML_DEPTH = 20
YAML_VALUES = 500_000
BUNDLE_BYTES = 1024 * MIB
ARCHIVE_MEMBERS = 1_000
