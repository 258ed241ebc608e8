"""How many slots and tokens a medium takes, and the text around them. Only sound is decoded for this."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lmc.config.model import ModelConfig
from lmc.data.media.audio import audio_length
from lmc.data.media.files import KINDS, Limits, MediaRoot, Medium, PlacedMedium, reading
from lmc.data.media.image import Size, choose_grid, image_size, tile_count
from lmc.data.media.spectrogram import window_lengths
from lmc.data.media.video import spaced, timeline
from lmc.data.records import BadRecord

SLOT_MARK = "\ufdd6"  # Stands for one tile, frame or window while the text is tokenised.
FEWER_TILES = (12, 8, 6, 4, 2, 1)  # Megatron's steps down, for an example that is too long
WRAPPERS = {"nvlm": ("<Image>", "</Image>"), "internvl": ("<img>", "</img>")}
AROUND = "<fake_token_around_image>"  # SmolVLM's


def slots_used(media: Sequence[PlacedMedium]) -> dict[str, int]:
    return {kind: sum(len(medium.starts) for medium in media if medium.kind == kind) for kind in KINDS}


class SlotLayout(NamedTuple):
    model: ModelConfig
    limits: Limits
    most_slots: Mapping[str, int]  # in a row, for the kinds that have a limit
    prompt_format: str | None

    @property
    def key(self) -> list[object]:
        """All of this on which tokens depend."""
        model = self.model
        image = model.image.model_dump(include={"height", "tiling", "max_tiles", "thumbnail", "tile_tags", "wrapper"})
        return [model.slot_tokens, image, model.video.frames, model.audio.samples, *self[1:]]

    def choices(self, media: Sequence[Medium], root: MediaRoot, where: str) -> Iterator[list[PlacedMedium]]:
        """The media with their shapes, and then again with ever fewer tiles to an image."""
        image = self.model.image
        measured = [PlacedMedium(*medium, self._measure(medium, root), (), root, where) for medium in media]
        has_image = any(medium.kind == "image" for medium in media)
        for most in (image.max_tiles, *(fewer for fewer in FEWER_TILES if has_image and fewer < image.max_tiles)):
            yield [m._replace(shape=choose_grid(m.shape, image, most)) if m.kind == "image" else m for m in measured]

    def _measure(self, medium: Medium, root: MediaRoot) -> Size:
        if medium.kind not in self.model.slot_tokens:
            raise BadRecord(f"it has {medium.kind}, which the model does not read")
        if frames := medium.file.frames:
            for number in spaced(len(frames), self.model.video.frames):
                with reading("frame", frames[number], root) as stream:
                    image_size(stream, self.limits, upright=False)
            return self.model.video.frames, 1
        with reading(*medium, root) as stream:
            if medium.kind == "image":
                return image_size(stream, self.limits, upright=self.model.image.tiling != "none")
            if medium.kind == "audio":
                return audio_length(stream, self.limits, medium.file.segment), 1
            timeline(stream, self.limits)
            return self.model.video.frames, 1

    def features(self, medium: PlacedMedium) -> list[Sequence[int]]:
        """For each of its slots, the features that become tokens."""
        model = self.model
        if medium.kind == "audio":
            return [model.audio.kept(samples) for samples in window_lengths(medium.shape[0], model.audio)]
        count = tile_count(medium.shape, model.image) if medium.kind == "image" else medium.shape[0]
        return [range(model.slot_tokens[medium.kind])] * count

    def placeholder(self, medium: PlacedMedium) -> str:
        """Its slots, with the tags and the wrapper that go around them."""
        image, (columns, rows), count = self.model.image, medium.shape, len(self.features(medium))
        if medium.kind == "audio":
            return SLOT_MARK * count
        if image.wrapper == "smolvlm":
            whole = f"{AROUND}<global-img>{SLOT_MARK}{AROUND}"
            if medium.kind == "video" or count == 1:
                return whole * count
            cells = [[f"<row_{row + 1}_col_{column + 1}>" for column in range(columns)] for row in range(rows)]
            lines = ["".join(AROUND + cell + SLOT_MARK for cell in line) for line in cells]
            return "\n".join(lines) + "\n" + (f"\n{whole}" if image.thumbnail else AROUND)
        tags = [""] * count
        if image.tile_tags and medium.kind == "image":  # As in Megatron, the last tile is always tagged as the whole.
            last = "<tile_global>" if self.prompt_format == "nvlm-yi-34b" else "<tile_global_thumbnail>"
            tags = [*(f"<tile_{number}>" for number in range(1, count)), last]
        before, after = WRAPPERS.get(image.wrapper, ("", ""))
        return before + "".join(tag + SLOT_MARK for tag in tags) + after
