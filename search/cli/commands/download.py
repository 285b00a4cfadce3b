"""`lottery download`: fetch pretrained weights, so that a search needs no network connection."""

from typing import Annotated

from typer import Argument


def download_weights(
    what: Annotated[
        str | None, Argument(help="As for `search`. Default: any search with default settings.")
    ] = None,
) -> None:
    """Download the pretrained weights that a search may use, so that it runs offline."""
    from search.preparation.backbones import open_networks, open_spec_network
    from search.spec.parsing import read_spec
    from search.spec.schema import DataSpec, Spec

    default_spec = Spec(target=DataSpec(data="unspecified"))
    spec = default_spec if what is None else read_spec(what, require_data=False)
    if spec.model.weights != "imagenet":
        print(f"{what} uses no pretrained weights, so there is nothing to download.")
        return
    networks = open_networks(spec) if spec.searches_backbones else {None: open_spec_network(spec)}
    for network in networks.values():
        if network.weights_tag:
            print(f"{network.weights_tag}\tlicense {network.weights_license or 'unknown'}")
        else:  # Its function has been called, and has fetched whatever it fetches.
            print(f"{network.architecture.name}\tits own weights")
