export GIT_{AUTHOR,COMMITTER}_{NAME=Ann,EMAIL=ann@example.org,DATE='1000000000 +0000'}
git init -q -b main origin
cd origin
for number in $(seq 40); do seq "$number" 500 >"file$number"; done
git add .
git commit -qm 'Add files'
git switch -qc topic
git mv file1 renamed
echo more >>file2
git commit -qam 'Change files'
git switch -q main
git rm -q file3
git commit -qm 'Remove a file'
git merge -q --no-edit topic
git gc -q
git fsck
cd ..
git clone -q "file://$PWD/origin" clone
cd clone
git log --graph --format='%h %s' --stat
echo edit >>file4
git status --short
git stash -q
git grep -c '^39$' | wc -l
