"""Lightning callbacks that name the cause of silent training bugs."""
