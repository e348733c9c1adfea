"""The five roles as a model plays them: what each is asked, and how its reply is read."""
