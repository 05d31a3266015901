"""A loaded model, and what can be done with it short of training.

The four steps of fine-tuning each have a file:

    loading.py        from_pretrained
    quantization.py   the BitsAndBytesConfig, and `quantize`
    lora.py           the LoraConfig, and get_peft_model
    generation.py     generate, under autocast

handle.py has the `Model` that they all work on. labels.py, schemas.py and labelling.py build `classify`, `schema=` and
`label` on generation. The other files serve these.
"""
