"""Register the `geocoding:` check type: presets, claims, held-out slices, coordinate relations and the oracle."""

from collections.abc import Iterator

from pytest_mailwoman.checks.metamorphic.relation import list_transform_dependencies
from pytest_mailwoman.evaluation.check import Check, Context, Dependency, ExemptDependency, Kind
from pytest_mailwoman.geocoding.checks import plan_claim_checks, plan_coordinate_relation_checks, plan_oracle_checks
from pytest_mailwoman.geocoding.html import render_geocoding_section
from pytest_mailwoman.geocoding.presets import plan_preset_checks
from pytest_mailwoman.geocoding.resolvers import ResolverRegistry
from pytest_mailwoman.geocoding.spec import GEOCODING_KEY, GeocodingSection
from pytest_mailwoman.geocoding.suites import find_locations_file
from pytest_mailwoman.geocoding.terminal import format_geocoding_details


def plan_checks(section: GeocodingSection, context: Context) -> Iterator[Check]:
    resolvers = ResolverRegistry(context.spec)
    claim_checks = list(plan_claim_checks(section, resolvers))
    yield from plan_preset_checks(section, resolvers, claim_checks)
    yield from claim_checks
    yield from plan_coordinate_relation_checks(section, context, resolvers)
    yield from plan_oracle_checks(section, resolvers)


def _list_dependencies(section: GeocodingSection, context: Context) -> list[Dependency]:
    """Return the section's resolver files, test suite dependencies and user-defined transform files."""
    resolver_files = ResolverRegistry(context.spec).files
    locations_files = filter(None, map(find_locations_file, section.cases))
    exempt_files = map(ExemptDependency, (*resolver_files, *locations_files))
    return [*exempt_files, *list_transform_dependencies(section.relations, context)]


def pytest_mailwoman_checks() -> list[Kind]:
    return [
        Kind(
            GEOCODING_KEY,
            plan_checks,
            GeocodingSection,
            files=_list_dependencies,
            terminal=format_geocoding_details,
            page=render_geocoding_section,
        )
    ]
