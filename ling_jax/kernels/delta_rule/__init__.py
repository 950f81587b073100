"""Linear attention: Kimi Delta Attention (KDA), the gated delta rule and lightning attention."""
