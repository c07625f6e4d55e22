from .tiles import *
def choose(problem, sms, options):
    if problem.extents[0] <= 16: return Choice(HopperTile(16,(64,),True,staging=0))
    return Choice(HopperTile(128,(256,)))
