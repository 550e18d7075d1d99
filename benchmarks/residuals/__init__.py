"""SPRING against its peers on differential equations with known solutions."""
