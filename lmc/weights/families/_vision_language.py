"""What whole vision-language models share: a language model of another family, with a tower beside it."""

from abc import ABC, abstractmethod

from lmc.config.media import ImageConfig
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.encoders import UNUSED, tower_names
from lmc.weights.huggingface.family import Architecture, Family, find_family
from lmc.weights.huggingface.tables import with_prefixes


class VisionLanguage(Family, ABC):
    """Its `names` are the projector's. Its settings hold the image processor's too, as `image_processor`."""

    decoder_prefixes: dict[str, str]  # the start of the language model's own names -> that within the whole
    tower_prefixes: dict[str, str]  # for each kind of tower

    @abstractmethod
    def read_parts(self, settings: Settings) -> tuple[Settings, Options]:
        """The language model's config, and the options of `model.image`."""

    def describe(self, settings: Settings) -> Architecture:
        text, image = self.read_parts(settings)
        ImageConfig().replace(image).check("its tower")
        decoder = find_family(text).describe(text)
        model = decoder.model.replace({f"image.{name}": value for name, value in image.items()})

        tower = model.image.encoders[0]
        own = with_prefixes(tower_names(tower), {"": self.tower_prefixes[tower.kind]})
        names = with_prefixes(decoder.names, self.decoder_prefixes) | self.names
        names |= {f"image.encoders.0.{name}": theirs for name, theirs in own.items()}
        return Architecture(model, names, rf"{decoder.ignored}|vision_(tower|model)\.(.*\.)?{UNUSED}", self.prefixes)
