"""The numbers and arrays that stand for the state, the parameters and the time during a trace."""
