//! The forges, behind one interface.
