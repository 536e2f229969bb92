"""The group policy gradient with only torch and transformers, as docs/course/3-policy-gradient.md builds it.

Its gradient equals that of grpo.py. Shapes: P prompts, G responses to each, T tokens in a response.

    python examples/grpo_by_hand.py
"""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The film was", "I went to the"]
GROUP_SIZE = 8
MAX_NEW_TOKENS = 8
LEARNING_RATE = 1e-4


def reward(text: str) -> float:
    return text.count("e")


def sample(policy: PreTrainedModel, prompt: Tensor, eos: int) -> Tensor:
    """A response for each row of the prompt, padded with EOS tokens: (G, T). With top_k=0, any token can be drawn."""
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_NEW_TOKENS, "pad_token_id": eos}
    return policy.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[:, prompt.shape[1] :]


def response_mask(responses: Tensor, eos: int) -> Tensor:
    """True up to and including a response's first EOS token: (G, T)."""
    is_eos = (responses == eos).long()
    return is_eos.cumsum(1) - is_eos == 0


def token_logprobs(policy: PreTrainedModel, prompt: Tensor, responses: Tensor) -> Tensor:
    """Each response token's log-prob: (G, T). The logits at a position predict the token after it."""
    logits = policy(torch.cat([prompt, responses], dim=1)).logits[:, prompt.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(-1, responses[..., None])[..., 0]


def main(steps: int = 30) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy = AutoModelForCausalLM.from_pretrained(MODEL)  # which comes with dropout off
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)
    prompts = [torch.tensor([tokenizer.encode(prompt)] * GROUP_SIZE) for prompt in PROMPTS]

    for step in range(1, steps + 1):
        groups = [sample(policy, prompt, tokenizer.eos_token_id) for prompt in prompts]
        texts = [tokenizer.batch_decode(group, skip_special_tokens=True) for group in groups]
        rewards = torch.tensor([[reward(text) for text in group] for group in texts]).float()  # (P, G)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std() + 1e-4)

        optimizer.zero_grad()
        masks = [response_mask(group, tokenizer.eos_token_id) for group in groups]
        tokens = sum(mask.sum() for mask in masks)
        for prompt, group, mask, advantage in zip(prompts, groups, masks, advantages, strict=True):
            logprobs = (token_logprobs(policy, prompt, group) * mask).sum(1)  # (G,)
            loss = -(advantage * logprobs).sum() / tokens
            loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}: reward {rewards.mean():.2f}, {PROMPTS[0] + texts[0][0]!r}")


if __name__ == "__main__":
    main()
