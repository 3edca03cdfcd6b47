"""Builds a user's blocks, and refuses those that would train another model than was written."""

from functools import partial

from torch import nn

from megatron.errors import UserError
from megatron.model.adapters import check_frozen
from megatron.model.builder import ModelBuilder
from megatron.model.context import call_seeded
from megatron.model.own.rules import Trial
from megatron.model.own.stock import StockParts
from megatron.model.recipe import Recipe
from megatron.parallel.initial import seed_from


class OwnCode:
    """This rank's blocks from a recipe. With the stock block and loss, it only builds them."""

    def __init__(self, builder: ModelBuilder, recipe: Recipe) -> None:
        self._builder, self._recipe, self._stock = builder, recipe, StockParts()
        self._blocks: dict[str, nn.Module] = {}  # the user's, by their layers' names

    def build(self, layer: int) -> nn.Module:
        builder = self._builder
        if builder.stock_blocks:
            return self._recipe.block(builder, layer)
        block = self._built(layer, self._stock).to(builder.mesh.device, builder.dtype)
        if builder.config.lora.lora_rank:
            check_frozen(block)
        self._blocks[builder.spec.layers[layer].layer.name] = block
        return block

    def check_at_start(self) -> None:
        """Call it once all of this rank's blocks are built, and before their weights get memory. All ranks call it."""
        self.check_stock_parts()
        if self._builder.mesh.device.type == "meta":
            return
        if self._blocks:
            self._check_stages_share_nothing()
            Trial(self._builder, self._blocks, self._stock).run()
            self.check_stock_parts()
        if self._recipe.loss is not None:
            Trial.of_loss(self._builder, self._recipe.loss).run()

    def check_stock_parts(self) -> None:
        self._stock.check({module for block in self._blocks.values() for module in block.modules()})

    def _built(self, layer: int, stock: StockParts) -> nn.Module:
        # Ordinary modules in a user's block draw their own values, which must be the same in every layout.
        seed, build = seed_from(self._builder.config.run.seed, layer), partial(self._recipe.block, self._builder, layer)
        with stock.building():
            block = call_seeded(build, seed, self._builder.mesh.device)
        if not isinstance(block, nn.Module):
            raise UserError(f"Recipe's block returned a {type(block).__name__} for layer {layer}. Return an nn.Module.")
        return block

    def _check_stages_share_nothing(self) -> None:
        """Builds the other pipeline ranks' blocks, to find any parameter that both they and ours would train."""
        trained = {
            parameter: key
            for name, block in self._blocks.items()
            for key, parameter in block.named_parameters(name)
            if parameter.requires_grad
        }
        for layer, spec in enumerate(self._builder.spec.layers):
            others = () if spec.layer.name in self._blocks else self._built(layer, StockParts()).parameters()
            if shared := next((trained[each] for each in others if each in trained), None):
                raise UserError(
                    f"{shared} is also a parameter of {spec.layer.name}, on another pipeline rank, and each rank would "
                    "train a copy of its own. Give each layer its own parameters, or train without a pipeline."
                )
