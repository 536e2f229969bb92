"""On trained weights and a real chat template, the standalone scripts give the root scripts' losses and gradients."""

import kit
import plain_form
import pytest

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = kit.CHATS[:2]


@pytest.mark.parametrize("script", ["dpo", "ppo"])
def test_a_policy_gets_the_same_loss_and_gradient(script):
    flags = {"model": kit.real(INSTRUCT), "dataset": ROWS, "batch_size": 2, "max_steps": 1}
    if script == "ppo":
        flags |= {"dataset": plain_form.prompts_of(ROWS), "reward_fn": f"{kit.REWARDS}:low_ids"}
        flags |= {"ppo_epochs": 1, "num_minibatches": 1}
    plain_form.assert_both_forms_agree(script, **flags)


def test_a_reward_model_gets_the_same_loss_and_gradient():
    """The two forms draw a new head differently, so both go on from one that the standalone script has made."""
    flags = {"dataset": ROWS, "batch_size": 2, "max_steps": 1, "learning_rate": 0}
    plain_form.train("reward", model=kit.real(INSTRUCT), output_dir="start", **flags)
    plain_form.assert_both_forms_agree("reward", model="start", **flags)
