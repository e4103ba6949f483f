"""The cosmos model of Ordabayev et al. (2022), and users' programs that build on it."""
