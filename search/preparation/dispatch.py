"""Selecting the preparation for the kind of search that a spec or a stored run describes."""

from lottery.errors import InputError
from lottery.models import import_timm_without_dynamo
from search.preparation.context import PreparedSearch, SearchContext
from search.preparation.update import prepare_update_search
from search.spec.backbone_space import DEFAULT_NETWORKS, list_network_names
from search.spec.schema import BACKBONE_DIMENSIONS, Spec


def prepare_search(spec: Spec, context: SearchContext) -> PreparedSearch:
    """Resolve `spec`. A resumed run remains the kind of search that it started as."""
    if context.stored and bool(spec.update) != ("update" in context.stored.spec):
        kind = "is no update" if spec.update else "is an update, which only its --from resumes"
        raise InputError(f"The run {context.run_directory} {kind}. Give --out a new directory.")
    if spec.update:
        return prepare_update_search(spec, context)
    searches_backbones = spec.searches_backbones
    if context.stored:
        searches_backbones = Spec.model_validate(context.stored.spec).has_backbone_dimensions
        if spec.has_backbone_dimensions and not searches_backbones:
            raise InputError(
                f"{context.run_directory} holds a search of one network, which cannot gain "
                f"space.{min(BACKBONE_DIMENSIONS & spec.listed_dimensions)}. Give --out a new "
                "directory."
            )
    elif list_network_names(spec) == DEFAULT_NETWORKS:
        # No network can be invalid, so the workers need not wait for torch to validate one.
        context.get_executor()
    import_timm_without_dynamo()  # Only the workers train.
    from search.preparation.backbones import prepare_backbone_search
    from search.preparation.single_network import prepare_single_network_search

    prepare = prepare_backbone_search if searches_backbones else prepare_single_network_search
    return prepare(spec, context)
