"""The kernel solver: working-set decomposition with SMO subproblems."""
