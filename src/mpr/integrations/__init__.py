"""What joins `Guard` to LangChain and LangGraph."""
