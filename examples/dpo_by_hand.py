"""DPO with only torch and transformers, as docs/course/5-dpo.md builds it. Its gradient equals that of dpo.py.

python examples/dpo_by_hand.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

MODEL = "distilbert/distilgpt2"
BETA = 0.1
LEARNING_RATE = 1e-5
PAIRS = [  # a prompt, the chosen answer and the rejected one
    ("The film was", " a delight from start to end.", " a bore."),
    ("The acting is", " wonderful.", " wooden and dull."),
    ("I found the story", " warm and clever.", " hard to sit through."),
    ("The ending", " left me smiling.", " made no sense at all."),
]


def answer_logprob(model: PreTrainedModel, prompt: list[int], answer: list[int]) -> Tensor:
    """log pi(answer | prompt). The logits at a position predict the token after it."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]  # (T, vocabulary)
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def implicit_reward(
    policy: PreTrainedModel, reference: PreTrainedModel, prompt: list[int], answer: list[int]
) -> Tensor:
    return BETA * (answer_logprob(policy, prompt, answer) - answer_logprob(reference, prompt, answer))


def main(steps: int = 10) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    policy = AutoModelForCausalLM.from_pretrained(MODEL)  # which comes with dropout off
    reference = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0.0, fused=True)

    for step in range(1, steps + 1):
        margins = []
        for prompt, chosen, rejected in PAIRS:
            prompt_ids = tokenizer.encode(prompt)
            chosen_ids = tokenizer.encode(chosen + tokenizer.eos_token, add_special_tokens=False)
            rejected_ids = tokenizer.encode(rejected + tokenizer.eos_token, add_special_tokens=False)
            chosen_reward = implicit_reward(policy, reference, prompt_ids, chosen_ids)
            rejected_reward = implicit_reward(policy, reference, prompt_ids, rejected_ids)
            margins.append(chosen_reward - rejected_reward)
        loss = -F.logsigmoid(torch.stack(margins)).mean()

        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}, margin {torch.stack(margins).mean().item():.3f}")


if __name__ == "__main__":
    main()
