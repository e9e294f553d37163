"""Traces latent attention: all heads share one cached vector per token, which is both their key and their value.

Each head's own matrices are applied to its query before attention and to its result afterwards, never to the cache.
"""

from dataclasses import dataclass

from pumice.dispatcher.attention import Cache, Heads
from pumice.dispatcher.expert_matrices import ExpertMatrices
from pumice.dispatcher.expert_product import HeadProduct
from pumice.dispatcher.launch import Launch
from pumice.dispatcher.matmul import EPILOGUES, FORMS, Consumer, Epilogue, Inputs, Needs, Product, epilogue_forms
from pumice.dispatcher.matrices import Matrix
from pumice.dispatcher.ops import Norm, Ops, Source, Stream
from pumice.gpu.commands import Argument
from pumice.gpu.memory import Buffer
from pumice.kernels.formats import TILE_ROWS

MOST_ROWS = 100_000  # tokens times heads in a step, so that attention's work list fits its room


@dataclass(frozen=True)
class Projection:
    """A matmul as the source of the next one. Where it can, its epilogue writes that one's input too."""

    ops: Ops
    product: Product
    inputs: Inputs
    norm: Norm | None = None  # of the results

    def then(self, matrix: Matrix, label: str) -> "Projection":
        product = Product(self.ops.planner, matrix, self.ops.columns, "store", label)
        return Projection(self.ops, product, self(product))

    @property
    def results(self) -> Stream:
        rows = self.product.rows
        return Stream(self.ops.scratch.get(self.product.label, 4 * self.ops.columns * rows), rows)

    def stored(self) -> Stream:
        """Runs it for its fp32 results alone."""
        results, product = self.results, self.product
        self.ops.multiply(product, self.inputs, Epilogue.storing(results.buffer, results.depth), product.fuses)
        return results

    def __call__(self, consumer: Consumer) -> Inputs:
        ops, product, results, norm, form = self.ops, self.product, self.results, self.norm, consumer.forms[0]
        worthwhile = product.defers_norm and consumer.defers_norm if norm else form != "f32"
        possible = product.fuses and consumer.forms == [form] and form in epilogue_forms(product.all_matvec)
        if not (worthwhile and possible):
            self.stored()
            return (ops.copied(results, norm) if norm else ops.floats(results.buffer, results.depth))(consumer)
        outputs, squares = ops.activations(product.label, form, results.depth), None
        constants = {"epilogue": EPILOGUES.index("projected"), "output_form": FORMS.index(form)}
        arguments: dict[str, Argument] = {"residual": results.buffer, "outputs": outputs, "output_width": results.depth}
        if norm:
            squares = ops.scratch.get(f"{product.label} squares", 4 * ops.columns * results.depth // TILE_ROWS)
            constants["starts_norm"] = True
            arguments |= {"norm_weights": norm.weights, "keys": squares}
        ops.launches += product.fused(self.inputs, Epilogue(constants, arguments))
        return Inputs({form: outputs}, squares, norm.epsilon if norm else 0.0)


def project_both(
    ops: Ops, matrices: tuple[Matrix, Matrix], source: Source, query_norm: Norm | None
) -> tuple[Projection, Stream]:
    """The queries or their latent, and beside them the keys' latent."""
    queries = Product(ops.planner, matrices[0], ops.columns, "store", "attn_q")
    latents = Product(ops.planner, matrices[1], ops.columns, "store", "attn_kv_a")
    inputs = source(Needs([queries, latents]))
    projected = Projection(ops, latents, inputs).stored()
    ops.launches[-1].overlaps = latents.fuses  # otherwise the two would use the same shares
    return Projection(ops, queries, inputs, query_norm), projected


def absorb_keys(
    ops: Ops,
    heads: Heads,
    cache: Cache,
    keys: ExpertMatrices,
    projection: Projection,
    latents: Stream,
    norm: Norm,
    rotations: Buffer,
    places: Buffer,
) -> Buffer:
    """Caches the step's latents and returns its queries: each head's product with its `keys`, then its turned part."""
    query_size, width = projection.product.rows // heads.queries, heads.queries * heads.size
    product = HeadProduct(ops.planner, keys, ops.columns, "attn_k_b", query_size)
    inputs, queries = projection(product), ops.scratch.get("queries", 2 * ops.columns * width)
    variant = ops.planner.row_variant("latent_stage", ops.columns, heads.size, **cache.constants(heads))
    arguments: dict[str, Argument] = {
        "projected": projection.results.buffer,
        "latents": latents.buffer,
        "norm_weights": norm.weights,
        "rotations": rotations,
        "places": places,
        "queries": queries,
        "keys": cache.keys,
        "rank": keys.rows,
        "query_size": query_size,
        "epsilon": norm.epsilon,
    }
    ops.launches.append(Launch(variant, (ops.columns,), arguments, "latent_stage", overlaps=True))
    halves = Epilogue({"epilogue": EPILOGUES.index("halves")}, {"outputs": queries, "output_width": width})
    ops.launches += product.fused(inputs, halves)
    return queries


def expand_values(ops: Ops, heads: Heads, values: ExpertMatrices, attended: Source) -> Source:
    product = HeadProduct(ops.planner, values, ops.columns, "attn_v_b", heads.size)
    return Projection(ops, product, attended(product))
