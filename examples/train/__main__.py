"""`python -m examples.train CONFIG --out DIR [--seed N]` trains one model.

With no arguments it rebuilds the corpus, both example models and the smoke run's log,
for which it needs the packages in golden/requirements.txt and npm.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from examples.train.config import read_config
from examples.train.corpus import write_corpus
from examples.train.fit import LOG_FILENAME
from examples.train.run import train_bundle
from pytest_mailwoman.base.errors import InputError

EXAMPLES_DIRECTORY = Path(__file__).parent.parent


def train_from_config_file(path: Path, output_directory: Path, seed: int | None = None) -> None:
    config = read_config(path)
    if seed is not None:
        config.train.seed = seed
    train_bundle(config, path.stem, output_directory)
    print(f"Trained {path.name} into {output_directory}")


def rebuild_examples() -> None:
    write_corpus()
    for name in ("older", "newer"):
        train_from_config_file(EXAMPLES_DIRECTORY / "configs" / f"{name}.yaml", EXAMPLES_DIRECTORY / "models" / name)
    with tempfile.TemporaryDirectory() as temp_directory:
        train_from_config_file(EXAMPLES_DIRECTORY / "configs" / "smoke-healthy.yaml", Path(temp_directory))
        shutil.copyfile(Path(temp_directory, LOG_FILENAME), EXAMPLES_DIRECTORY / "smoke" / LOG_FILENAME)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.train", description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, help="a YAML file like those in examples/configs")
    parser.add_argument("--out", type=Path, help="the directory for the bundle, its config and its log")
    parser.add_argument("--seed", type=int, help="overrides the config's seed")
    options = parser.parse_args()
    if (options.seed or 0) < 0:
        parser.error("--seed cannot be negative")
    try:
        if options.config and options.out:
            train_from_config_file(options.config, options.out, options.seed)
        elif options.config or options.out or options.seed is not None:
            parser.error("give both CONFIG and --out, or no arguments to rebuild everything")
        else:
            rebuild_examples()
    except InputError as error:
        parser.exit(4, f"error: {error}\n")


if __name__ == "__main__":
    main()
