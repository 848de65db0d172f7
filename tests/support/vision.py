"""Small vision-language models, with random weights."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing

from support.language import byte_tokenizer, language_model

TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: {% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}</s>{% endfor %}bot: "
)
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def processor_of(family):
    tokenizer = byte_tokenizer(None)
    tags = ["<image>", "<global-img>", "<fake_token_around_image>", "<end_of_utterance>"]
    tags += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer.add_special_tokens({"extra_special_tokens": tags, "pad_token": "</s>"})
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        pixels = transformers.Idefics3ImageProcessorPil(**sizes)
        return transformers.Idefics3Processor(pixels, tokenizer, 4, TEMPLATE)
    # As Llama's does, and LLaVA's template writes none.
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=start)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(pixels, tokenizer, 8, chat_template=TEMPLATE, **options)


def picture_model(family, **sizes):
    """With its processor."""
    processor = processor_of(family)
    config = transformers.AutoConfig.for_model(
        family,
        text_config=language_model(
            "llama", vocab_size=len(processor.tokenizer), **sizes
        ).config.to_dict(),
        vision_config=TOWER,
        image_token_id=processor.tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for weight in model.eval().parameters():
        weight += torch.randn_like(weight) * 0.1
    return model, processor


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    )


def asking(*parts):
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]
