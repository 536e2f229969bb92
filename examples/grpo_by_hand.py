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
LEARNING_RATE = 5e-5


def reward(text: str) -> float:
    return text.count("e")


@torch.no_grad()
def sample(policy: PreTrainedModel, prompt: list[int], eos: int) -> list[list[int]]:
    """A group of responses, each up to its first EOS token. With top_k=0, every token can be drawn."""
    ids = torch.tensor([prompt] * GROUP_SIZE)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_NEW_TOKENS, "pad_token_id": eos}
    rows = policy.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, len(prompt) :].tolist()
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows]


def response_logprob(policy: PreTrainedModel, prompt: list[int], response: list[int]) -> Tensor:
    """log pi(response | prompt). The logits at a position predict the token after it."""
    logits = policy(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]  # (T, vocabulary)
    return logits.log_softmax(-1)[range(len(response)), response].sum()


def main(steps: int = 15) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy = AutoModelForCausalLM.from_pretrained(MODEL)  # which comes with dropout off
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0.0)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]

    for step in range(1, steps + 1):
        groups = [sample(policy, prompt, tokenizer.eos_token_id) for prompt in prompts]
        texts = [tokenizer.batch_decode(group, skip_special_tokens=True) for group in groups]
        rewards = torch.tensor([[reward(text) for text in group] for group in texts]).float()  # (P, G)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std() + 1e-4)

        optimizer.zero_grad()
        tokens = sum(len(response) for group in groups for response in group)
        for prompt, group, group_advantages in zip(prompts, groups, advantages, strict=True):
            logprobs = torch.stack([response_logprob(policy, prompt, response) for response in group])  # (G,)
            loss = -(group_advantages * logprobs).sum() / tokens
            loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}: reward {rewards.mean():.2f}, {PROMPTS[0] + texts[0][0]!r}")


if __name__ == "__main__":
    main()
