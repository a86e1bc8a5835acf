"""The models in data/, whose files name this module."""

import torch
import torch.nn.functional as F
import transformers


class Tiny(transformers.PreTrainedModel):
    def __init__(self):
        torch.nn.Module.__init__(self)  # With no config, the file suits any transformers.
        self.embed_tokens = torch.nn.Embedding(7, 4)
        self.lm_head = torch.nn.Linear(4, 7)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embed_tokens(input_ids))
        return F.cross_entropy(logits, labels), logits


class Talker(Tiny):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embed_tokens(input_ids))
        return None if labels is None else F.cross_entropy(logits, labels), logits

    def generate(self, input_ids):
        return self(input_ids)[1].sort().indices[:, -1]


def doubled(model, input_ids, labels=None):
    """A forward that another library had put on the model before it was enabled."""
    loss, logits = type(model).forward(model, input_ids, labels)
    return 2 * loss, logits
