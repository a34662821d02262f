"""The collector for slots that step at their own pace. A slot is one agent in one env."""
