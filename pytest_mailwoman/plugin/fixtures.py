"""The implementation of the fixtures, in whichever process runs the user's tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.gate.inputs import ModelPair
from pytest_mailwoman.gate.public_types import LoadedModel, Run
from pytest_mailwoman.parsers.predictor import Predictor
from pytest_mailwoman.plugin import disable_assertion_rewriting


class FixtureProvider:
    def __init__(
        self,
        config: pytest.Config,
        load_models: Callable[[], tuple[ModelPair, Predictor]],
        get_run: Callable[[], Run | None],
    ):
        self._config, self._load_models, self._get_run = config, cache(load_models), get_run

    def load_candidate(self) -> LoadedModel:
        with self._fail_test_on_input_error():
            models, predictor = self._load_models()
            return LoadedModel(models.candidate, predictor)

    def load_baseline(self) -> LoadedModel:
        with self._fail_test_on_input_error():
            models, predictor = self._load_models()
            if models.baseline is None:
                raise InputError("the spec names no `baseline`. Add one, or pass --mw-baseline.")
            return LoadedModel(models.baseline, predictor)

    def get_run(self) -> Run:
        with self._fail_test_on_input_error():
            if (run := self._get_run()) is None:
                raise InputError("the checks did not run. Add `mw_run` to the test's parameters.")
            return run

    @contextmanager
    def _fail_test_on_input_error(self) -> Iterator[None]:
        try:
            with disable_assertion_rewriting(self._config):
                yield
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
