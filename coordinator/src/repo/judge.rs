//! Shows the gate a change between two trees.

use anyhow::Result;
use bstr::BString;

use super::{Difference, Kind, Node, Objects};
use crate::gate::{self, Rules, Verdict};
use crate::ids::ObjectId;

impl Objects {
    /// The verdict on `changes`, which lead to `tree`.
    pub fn judge(&self, rules: &Rules, changes: &[Difference], tree: ObjectId) -> Result<Verdict> {
        let side = |node: Option<Node>| node.map(|node| self.side(node)).transpose();
        let entry = |change: &Difference| {
            Ok(gate::Entry { path: change.path.clone(), old: side(change.old)?, new: side(change.new)? })
        };
        let entries = changes.iter().map(entry).collect::<Result<Vec<_>>>()?;
        gate::judge(rules, &entries, &NewTree { objects: self, tree })
    }

    fn side(&self, node: Node) -> Result<gate::Side> {
        let mode = node.kind.into();
        let size = if mode == gate::Mode::Gitlink { 0 } else { self.size(node.id)? };
        Ok(gate::Side { mode, id: node.id, size })
    }
}

impl From<Kind> for gate::Mode {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::File => Self::File,
            Kind::Executable => Self::Executable,
            Kind::Link => Self::Link,
            Kind::Submodule | Kind::Folder => Self::Gitlink,
        }
    }
}

struct NewTree<'a> {
    objects: &'a Objects,
    tree: ObjectId,
}

impl gate::Contents for NewTree<'_> {
    type Error = anyhow::Error;

    fn blob(&self, id: ObjectId) -> Result<Vec<u8>> {
        self.objects.read(id)
    }

    fn links(&self) -> Result<Vec<(BString, ObjectId)>> {
        let leaves = self.objects.leaves(self.tree)?.into_iter();
        Ok(leaves.filter(|(_, node)| node.kind == Kind::Link).map(|(path, node)| (path, node.id)).collect())
    }
}
