"""What the catalog tells of samples without reading them: their places, and their shapes."""

from h5feed_protocol import limits
from h5feed_protocol.errors import ProtocolError
from h5feed_protocol.messages import ListSamples, SampleFacts
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import Ints, broadcast, pick, picks
from h5feed_server.plan.overlap import spans
from h5feed_server.plan.runs import stored_runs
from h5feed_server.plan.samples import Samples, locate


def sample_facts(catalog: Catalog, request: ListSamples) -> SampleFacts:
    """One page, whose cost does not grow with the dataset."""
    indices, count = (
        request.indices,
        len(catalog.items) if request.fact == "first" else catalog.samples,
    )
    if not (
        0 < len(indices) <= limits.MAX_SAMPLES_LISTED
        and 0 <= indices.min() <= indices.max() < count
    ):
        raise ProtocolError(
            f"a list has 1 to {limits.MAX_SAMPLES_LISTED} numbers, each below {count}"
        )
    if request.fact == "first":
        return SampleFacts([catalog.bounds[indices]])
    samples = locate(catalog, indices, None, 0, 0)
    columns: list[Ints]
    if request.fact == "shape":
        field = next((field for field in catalog.fields if field.name == request.field), None)
        columns = _extents(catalog, field, samples) if field else []
    elif request.fact == "span":
        columns = spans(catalog, samples)
    elif request.fact == "file":
        columns = [pick(catalog.items.file, catalog.items.match_of(samples.item))]
    else:
        columns = [samples.item if request.fact == "item" else samples.row]
    return SampleFacts([broadcast(column, len(samples)) for column in columns])


def _extents(catalog: Catalog, field: ResolvedField, samples: Samples) -> list[Ints]:
    """Empty where a sample's lengths lie with its values, or are many."""
    if field.image or field.nested or (field.variable and not field.text):
        return []
    extents = picks(field.shape, samples.item)
    if field.runs:
        extents.insert(field.runs.position, stored_runs(catalog, field, samples).length)
    return extents
