"""What differs between the model types that take images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise.errors import ConfigError, InputError, UnsupportedError
from shardwise.families.config import ConfigReader
from shardwise.families.positions import rope_parameters

Inputs = Mapping[str, Any]  # What the image processor made of one image.
TokenOf = Callable[[str], int]


@dataclass(frozen=True)
class Layout:
    """The tokens that replace an image's placeholder."""

    ids: Sequence[int]
    runs: Sequence[range]  # The places in `ids` that take the tower's rows.
    columns: int = 0  # Of the grid, under M-RoPE.


class Kind:
    """`config` is the whole model's."""

    modules: tuple[str, ...]  # Of transformers' base model: the tower and its projector.
    inputs: tuple[str, ...]  # The image processor's results that `get_image_features` takes.
    margin = ""  # Text that transformers' processor puts on both sides of an image.

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def placeholder(self) -> int:
        """The token that the chat template writes for an image."""
        return int(self.config.image_token_id)

    @property
    def row_bytes(self) -> int:
        """Of what the tower makes for one token."""
        planes = 1 + len(getattr(self.config.vision_config, "deepstack_visual_indexes", None) or ())
        return 4 * planes * int(self.config.text_config.hidden_size)

    def image_spec(self, spec: _core.ModelSpec) -> _core.ImageSpec:
        return _core.ImageSpec()

    def processor_options(self) -> dict[str, Any]:
        return {}

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        raise NotImplementedError

    def _framed(self, count: int) -> Layout:
        config = self.config
        return Layout(
            [config.boi_token_id, *[config.image_token_id] * count, config.eoi_token_id], [range(1, 1 + count)]
        )


class _Qwen(Kind):
    """The rotary pairs take turns among the three axes, until height and width have had their shares."""

    modules = ("visual",)
    inputs = ("pixel_values", "image_grid_thw")
    sections = (11, 11, 10)  # Where the config has none.

    def image_spec(self, spec: _core.ModelSpec) -> _core.ImageSpec:
        sections = rope_parameters(ConfigReader(self.config.text_config)).get("mrope_section", self.sections)
        if not isinstance(sections, list | tuple) or [type(count) for count in sections] != [int] * 3:
            raise ConfigError(f"the config has mrope_section={sections!r}; give three whole numbers")
        images = _core.ImageSpec()
        images.rotary_axes = self._axes(
            sections, max((len(each.rotary.frequencies) for each in spec.attentions), default=0)
        )
        return images

    def _axes(self, sections: Sequence[int], pairs: int) -> list[float]:
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        merged = self.config.vision_config.spatial_merge_size
        rows, columns = (int(patches) // merged for patches in inputs["image_grid_thw"][0][1:])
        return Layout([self.placeholder] * (rows * columns), [range(rows * columns)], columns)


class _Qwen3(_Qwen):
    sections = (24, 20, 20)


class _Qwen2(_Qwen):
    """Each axis has one run of the rotary pairs."""

    sections = (16, 24, 24)

    def _axes(self, sections: Sequence[int], pairs: int) -> list[float]:
        if sum(sections) != pairs or min(sections) < 0:
            raise ConfigError(f"the config has mrope_section={list(sections)}; give three parts of {pairs}")
        return [axis for axis, count in enumerate(sections) for _ in range(count)]


class _Gemma3(Kind):
    modules = ("vision_tower", "multi_modal_projector")
    inputs = ("pixel_values",)
    margin = "\n\n"

    @property
    def placeholder(self) -> int:
        return int(self.config.boi_token_id)

    def image_spec(self, spec: _core.ModelSpec) -> _core.ImageSpec:
        images = _core.ImageSpec()
        images.two_way = _core.TwoWayLayers.ALL
        return images

    def processor_options(self) -> dict[str, Any]:
        return {"do_convert_rgb": True}  # As its whole processor does, whatever the files say.

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        if len(inputs["pixel_values"]) > 1:
            raise UnsupportedError("the image processor has do_pan_and_scan, which shardwise lacks; set it to false")
        return self._framed(self.config.mm_tokens_per_image)


class _Gemma4(Kind):
    modules: tuple[str, ...] = ("vision_tower", "embed_vision")
    inputs = ("pixel_values", "image_position_ids")
    two_way = _core.TwoWayLayers.WINDOWED
    positions = "position_embedding_size"  # The tower's config has their number for a side under this name.

    def image_spec(self, spec: _core.ModelSpec) -> _core.ImageSpec:
        images, text = _core.ImageSpec(), self.config.text_config
        if text.use_bidirectional_attention == "vision":
            images.two_way = self.two_way
        if getattr(text, "hidden_size_per_layer_input", 0):
            if not isinstance(text.pad_token_id, int) or not 0 <= text.pad_token_id < spec.vocabulary:
                raise ConfigError(f"the config has pad_token_id={text.pad_token_id}; give one of the model's tokens")
            images.table_token = text.pad_token_id
        return images

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        # On a GPU, a look-up beyond the table would end all of the process's work there.
        if int(inputs["image_position_ids"].max()) >= getattr(self.config.vision_config, self.positions):
            raise InputError("an image is longer than the vision tower has positions for; crop it")
        return self._framed(int(inputs["num_soft_tokens_per_image"][0]))


class _Gemma4Unified(_Gemma4):
    """As in transformers' `forward`, and so in its `generate`. Only with a static cache does that mask as Gemma 4."""

    modules = ("embed_vision",)
    two_way = _core.TwoWayLayers.ALL
    positions = "mm_posemb_size"

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        """That `forward` also lifts the window within an image, which the engine does not."""
        layout, text = super().layout(inputs, token_of), self.config.text_config
        if text.use_bidirectional_attention == "vision" and len(layout.runs[0]) > text.sliding_window:
            raise UnsupportedError(
                f"an image takes {len(layout.runs[0])} tokens, which is more than this model's window of "
                f"{text.sliding_window}; lower max_soft_tokens in its image processor's config"
            )
        return layout


class _Mistral3(Kind):
    modules = ("vision_tower", "multi_modal_projector")
    inputs = ("pixel_values", "image_sizes")

    @property
    def _token_pixels(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    def processor_options(self) -> dict[str, Any]:
        return {"patch_size": self._token_pixels}

    def layout(self, inputs: Inputs, token_of: TokenOf) -> Layout:
        rows, columns = (int(pixels) // self._token_pixels for pixels in inputs["image_sizes"][0])
        if rows * columns == 1:  # transformers' projector fails on it.
            raise InputError(
                f"an image is too small for this model; give one with a side of more than {self._token_pixels} pixels"
            )
        ids = [*[self.placeholder] * columns, token_of("[IMG_BREAK]")] * rows
        runs = [range(first, first + columns) for first in range(0, len(ids), columns + 1)]
        return Layout([*ids[:-1], token_of("[IMG_END]")], runs)


KINDS: dict[str, type[Kind]] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4Unified,
    "mistral3": _Mistral3,
    "qwen2_5_vl": _Qwen2,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "qwen3_vl": _Qwen3,
    "qwen3_vl_moe": _Qwen3,
    "qwen4": _Qwen,
    "qwen4_exp": _Qwen,
    "qwen4_moe": _Qwen,
}
